"""Option types and options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from rankwatch.common.addresses import default_state_dir, find_socket
from rankwatch.common.text import parse_duration
from rankwatch.daemon.settings import AUTO_HTTP, split_address
from rankwatch.diagnosis.checks.kinds import KINDS
from rankwatch.proto.membership import is_address

if TYPE_CHECKING:
    _ParamType = click.ParamType[Any]
else:  # generic only in recent releases of click
    _ParamType = click.ParamType

Command = Callable[..., Any]

PATH = click.Path(path_type=Path, readable=False)


class Duration(_ParamType):
    name = "duration"

    def __init__(self, allow_zero: bool = False) -> None:
        self._allow_zero = allow_zero

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            seconds = parse_duration(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if not seconds and not self._allow_zero:
            self.fail("it must be longer than 0", param, ctx)
        return seconds


class Address(_ParamType):
    name = "host:port"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            if value not in (AUTO_HTTP, ""):
                split_address(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return str(value)


class Kinds(_ParamType):
    name = "kinds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> frozenset[str]:
        kinds = frozenset(kind.strip() for kind in value.split(","))
        if unknown := kinds - {*KINDS, "any"}:
            self.fail(f"{min(unknown)!r} is not one of {', '.join(KINDS)} or any", param, ctx)
        # A job that has only become slower is ended only by those who ask for just that.
        return kinds | KINDS.keys() - {"slowdown"} if "any" in kinds else kinds


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    """An option that can also be given as RANKWATCH_<FLAG>."""
    variable = "RANKWATCH_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


class Reachable(_ParamType):
    name = "host:port"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value and not is_address(value):
            self.fail(f"{value!r} is not HOST:PORT", param, ctx)
        return str(value)


class WebhookUrl(_ParamType):
    name = "url"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        url = str(value).strip()  # a secret from a file often ends in a newline
        if url and not _is_web_url(url):
            self.fail("it is not an http:// or https:// URL. As a secret, it is not shown", param, ctx)
        return url


def _is_web_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_host and url.isprintable() and " " not in url


def _all_of(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda so_far, each: each(so_far), reversed(decorators), command)


def _peer_listen(default: str) -> Callable[[Command], Command]:
    text = f"Where other hosts' sidecars report, such as 0.0.0.0:19401. `{AUTO_HTTP}` opens it when needed."
    return option("--peer-listen", type=Address(), default=default, help=text)


_TLS_MODE = click.Choice(["off", "on", "mutual"])
_lead = option(
    "--lead",
    type=Reachable(),
    default="",
    help="A sidecar with --peer-tls mutual that is to judge jobs in place of rank 0's.",
)
peers_of_run = _all_of(_peer_listen(AUTO_HTTP), _lead)
peers_and_security = _all_of(
    _peer_listen(""),
    option(
        "--peer-advertise",
        type=Reachable(),
        default="",
        help="How other hosts reach that, behind NAT or in a pod.",
    ),
    _lead,
    option("--peer-tls", type=_TLS_MODE, default="off", help="TLS between sidecars."),
    option(
        "--peer-tls-name",
        default="",
        help="The name in leads' certificates, so that one serves all hosts. By default each one's address.",
    ),
    option("--http-tls", type=_TLS_MODE, default="off", help="TLS for HTTP."),
    option("--tls-cert", type=PATH, help="This sidecar's certificate, as PEM."),
    option("--tls-key", type=PATH, help="Its key."),
    option("--tls-ca", type=PATH, help="The authority that signs peers' and clients' certificates."),
    option(
        "--http-token-file",
        type=PATH,
        help="The token that shows all jobs. HTTP then needs it on loopback too. By default one is made.",
    ),
)
socket = option(
    "--socket",
    type=PATH,
    default=find_socket,
    callback=lambda _context, _param, path: path.absolute(),
    help="The sidecar's Unix socket. By default the host's in /run/rankwatch, or else one of this user's.",
)
state_dir = option(
    "--state-dir",
    type=PATH,
    default=default_state_dir,
    callback=lambda _context, _param, path: path.absolute(),
    help="Where incidents are kept. By default ~/.local/state/rankwatch/HOST.",
)
idle_after = option(
    "--idle-after",
    type=Duration(),
    help="How long a job may make no progress while no rank waits. By default 6 times --stall-after,"
    " or 3 times"
    " the longest such pause that it came back from.",
)
report_dir = option(
    "--report-dir", type=PATH, help="Also write each incident, and each job's report, here as JSON."
)
notify = _all_of(
    option(
        "--webhook",
        type=WebhookUrl(),
        default="",
        help="Post each incident here as JSON when it opens, sharpens and closes. Slack gets only its text."
        " The variable keeps the URL out of `ps`.",
    ),
    option(
        "--on-incident",
        metavar="COMMAND",
        default="",
        help="Run this shell command at those times, with the JSON on its standard input.",
    ),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, with everything in it.")
