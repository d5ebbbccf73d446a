"""Finds out who sends an HTTP request, before anything that can show a stack or an error text."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import ipaddress
from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rankwatch.daemon.serve.callers import loopback_caller
from rankwatch.daemon.serve.token import Token
from rankwatch.history.owners import ADMINISTRATOR, Caller
from rankwatch.present import html
from rankwatch.present.text import sentence

OPEN_PATHS = ("/metrics", "/-/healthy")
# A browser asks for a password only where it is refused.
LOGIN_PATH = "/login"

_caller: ContextVar[Caller] = ContextVar("caller")


def current_caller() -> Caller:
    return _caller.get()


def access_control(token: Token, knows_local_users: bool) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS:
            return await handler(request)
        offered = _offered(request)
        if offered is not None:
            caller = ADMINISTRATOR if token.fits(offered) else None
        elif not knows_local_users or request.path == LOGIN_PATH:
            caller = None
        elif _is_for_loopback(request):
            caller = await _local_caller(request)
        else:  # a web page has had its own name resolved to this host, to read us through the user's browser
            return _refusal(request, 403, "without the token, ask for this as localhost or 127.0.0.1")
        if caller is None:
            problem = (
                "this needs the sidecar's token" if offered is None else "that is not the sidecar's token"
            )
            how = "give it as the password with any user name, or as a bearer token"
            return _refusal(request, 401, f"{problem}: {token.whereabouts}; {how}")
        _caller.set(caller)
        return await handler(request)

    return guard


def _offered(request: web.Request) -> bytes | None:
    """Another scheme is meant for somebody else, such as a proxy."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":  # what a browser can send
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode(errors="replace") if scheme.lower() == "bearer" else None


def _is_for_loopback(request: web.Request) -> bool:
    with contextlib.suppress(ValueError):
        name = (request.url.host or "").removesuffix(".")
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


async def _local_caller(request: web.Request) -> Caller | None:
    ends = [request.get_extra_info(name) for name in ("peername", "sockname")]
    return await asyncio.to_thread(loopback_caller, *ends) if all(ends) else None


def _refusal(request: web.Request, status: int, reason: str) -> web.Response:
    headers = {"WWW-Authenticate": 'Basic realm="rankwatch"'} if status == 401 else {}
    if request.path.startswith("/api/"):
        return web.json_response({"error": reason}, status=status, headers=headers)
    text = html.refused(sentence(reason))
    return web.Response(text=text, status=status, content_type="text/html", headers=html.HEADERS | headers)
