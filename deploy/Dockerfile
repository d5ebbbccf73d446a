# The sidecar alone, without torch. From the repository's root: docker build -f deploy/Dockerfile -t rankwatch .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY proto proto
COPY hooks hooks
COPY client client
COPY daemon daemon
RUN python -m venv /opt/rankwatch && /opt/rankwatch/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/rankwatch /opt/rankwatch
RUN useradd --uid 19400 --user-group --no-create-home --shell /usr/sbin/nologin rankwatch \
    && install -d -o rankwatch -g rankwatch /run/rankwatch /var/lib/rankwatch
ENV PATH=/opt/rankwatch/bin:$PATH
ENV RANKWATCH_SOCKET=/run/rankwatch/sidecar.sock
ENV RANKWATCH_STATE_DIR=/var/lib/rankwatch
ENV RANKWATCH_HTTP=0.0.0.0:19400
# A number, so that Kubernetes can verify runAsNonRoot.
USER 19400:19400
EXPOSE 19400
ENTRYPOINT ["rankwatch"]
CMD ["daemon"]
