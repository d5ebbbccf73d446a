"""TLS and mutual TLS, for peers and for HTTP, from one certificate."""

from __future__ import annotations

import ssl

import grpc

from rankwatch.daemon.settings import Settings, StartupError


def http_context(settings: Settings) -> ssl.SSLContext | None:
    return None if settings.http_tls == "off" else _context(settings, "--http-tls", settings.http_tls)


def peer_credentials(
    settings: Settings,
) -> tuple[grpc.ChannelCredentials | None, grpc.ServerCredentials | None]:
    if settings.peer_tls == "off":
        return None, None
    _context(settings, "--peer-tls", settings.peer_tls)  # gRPC would fail later, and less clearly
    assert settings.tls_key is not None and settings.tls_cert is not None
    key, chain = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
    authority, mutual = (
        settings.tls_ca.read_bytes() if settings.tls_ca else None,
        settings.peer_tls == "mutual",
    )
    return (
        grpc.ssl_channel_credentials(authority, key if mutual else None, chain if mutual else None),
        grpc.ssl_server_credentials(
            [(key, chain)], authority if mutual else None, require_client_auth=mutual
        ),
    )


def _context(settings: Settings, flag: str, mode: str) -> ssl.SSLContext:
    if not settings.tls_cert or not settings.tls_key:
        raise StartupError(f"{flag} needs --tls-cert and --tls-key")
    if mode == "mutual" and not settings.tls_ca:
        raise StartupError(f"{flag} mutual needs --tls-ca")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=b"")
        if settings.tls_ca:
            context.load_verify_locations(settings.tls_ca)
    except OSError as error:
        raise StartupError(
            f"cannot use the certificate, key or authority: {error.strerror or error}"
        ) from error
    if mode == "mutual":
        context.verify_mode = ssl.CERT_REQUIRED
    return context
