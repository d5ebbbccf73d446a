"""Posts a notice. The URL is a secret, so no library's error text is passed on."""

from __future__ import annotations

import asyncio
import os
import re
import socket
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from rankwatch.history.notify.delivery import NotDelivered
from rankwatch.history.notify.notice import Notice

DEADLINE_SECONDS = 5.0

_SLACK_HOST = re.compile(r"(^|\.)slack(-gov)?\.com\.?$")
_SLACK_PATH = re.compile(r"/services/T\w+/B\w+/")


class Webhook:
    name = "the webhook"

    def __init__(self, url: str) -> None:
        self._url = url

    def send(self, notice: Notice) -> None:
        body, loop = notice.slack_body() if _is_slack(self._url) else notice.body(), _Loop()
        try:
            loop.run_until_complete(self._post(body))
        except asyncio.TimeoutError:
            raise NotDelivered(f"it did not answer within {DEADLINE_SECONDS:g} s") from None
        except aiohttp.ClientSSLError:
            raise NotDelivered("TLS failed, or its certificate is not trusted", may_pass=False) from None
        except aiohttp.ClientConnectorError as error:
            is_name = isinstance(error.os_error, socket.gaierror)
            why = "its host name is not known" if is_name else os.strerror(error.errno or 0)
            raise NotDelivered(why if error.errno else "it cannot be reached") from None
        except aiohttp.ClientError as error:
            raise NotDelivered(f"the request failed ({type(error).__name__})") from None
        finally:
            loop.close()

    def cancel(self) -> None:
        """A request ends with the process."""

    async def _post(self, body: bytes) -> None:
        timeout, headers = aiohttp.ClientTimeout(DEADLINE_SECONDS), {"Content-Type": "application/json"}
        async with (
            aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
            session.post(self._url, data=body, headers=headers, allow_redirects=False) as reply,
        ):
            if reply.status >= 300:
                busy = reply.status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
                after = reply.headers.get("Retry-After", "")
                raise NotDelivered(
                    f"it answered with status {reply.status}",
                    may_pass=busy or reply.status >= 500,
                    retry_after=float(after) if after.isdecimal() else 0.0,
                )


def _is_slack(url: str) -> bool:
    """Also behind a gateway, which keeps the path."""
    parts = urlsplit(url)
    return bool(_SLACK_HOST.search(parts.hostname or "") or _SLACK_PATH.search(parts.path))


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        """On this thread. At its exit, Python would wait for a pool's thread that DNS holds up."""
        return socket.getaddrinfo(host, port, **hints)
