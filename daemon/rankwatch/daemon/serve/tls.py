"""TLS and mutual TLS, for peers and for HTTP, from one certificate."""

from __future__ import annotations

import ssl

from rankwatch.daemon.cluster.wire import GRPC_PROTOCOL
from rankwatch.daemon.settings import Settings, StartupError


def http_context(settings: Settings) -> ssl.SSLContext | None:
    return None if settings.http_tls == "off" else _context(settings, "--http-tls", settings.http_tls)


def peer_contexts(settings: Settings) -> tuple[ssl.SSLContext | None, ssl.SSLContext | None]:
    """For reporting to a lead, and for being one."""
    if settings.peer_tls == "off":
        return None, None
    server, client = (
        _context(settings, "--peer-tls", settings.peer_tls),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    if settings.tls_ca:
        client.load_verify_locations(settings.tls_ca)
    else:
        client.load_default_certs()
    if settings.peer_tls == "mutual" and settings.tls_cert:
        client.load_cert_chain(settings.tls_cert, settings.tls_key, password=b"")
    for context in (client, server):
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the authority need not be a root
        context.set_alpn_protocols([GRPC_PROTOCOL])
    server.num_tickets = 0  # no session is ever resumed
    return client, server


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
