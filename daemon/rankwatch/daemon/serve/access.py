"""Beyond loopback, whatever can show a stack or an error text needs a token."""

from __future__ import annotations

import base64
import contextlib
import hmac
import logging
import os
import secrets
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rankwatch.daemon.incidents.sinks import NO_SPACE
from rankwatch.daemon.settings import Settings, StartupError

OPEN_PATHS = ("/metrics", "/-/healthy")
TOKEN_FILE_NAME = "http-token"
MIN_TOKEN_CHARS = 16

log = logging.getLogger(__name__)


def read_token(settings: Settings) -> bytes:
    """From the file that was named, or else from one in the state folder, which is made if need be."""
    path = settings.http_token_file or settings.state_dir / TOKEN_FILE_NAME
    try:
        if settings.http_token_file is None and not path.exists():
            _make_token(path)
        token = path.read_bytes().strip()
    except OSError as error:
        if error.errno in NO_SPACE:
            log.error("cannot write %s: %s; the API and the page stay locked", path, error.strerror)
            return secrets.token_urlsafe(32).encode()
        raise StartupError(f"cannot use the token file {path}: {error.strerror}") from error
    if len(token) < MIN_TOKEN_CHARS:
        raise StartupError(f"the token in {path} is shorter than {MIN_TOKEN_CHARS} characters")
    log.info("the API and the page need the token in %s", path)
    return token


def _make_token(path: Path) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "w") as file:
            file.write(f"{secrets.token_urlsafe(32)}\n")
    except OSError:
        path.unlink()  # an empty file would stop the next start
        raise


def require_token(token: bytes) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS or hmac.compare_digest(_offered(request), token):
            return await handler(request)
        said = {"error": "this needs the sidecar's token, as a bearer token or as the password"}
        return web.json_response(said, status=401, headers={"WWW-Authenticate": 'Basic realm="rankwatch"'})

    return guard


def _offered(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":  # what a browser can send
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
