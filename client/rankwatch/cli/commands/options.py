"""Option types and options that several commands share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from rankwatch.common.addresses import default_state_dir, find_socket
from rankwatch.common.text import parse_duration
from rankwatch.daemon.settings import AUTO, split_address
from rankwatch.proto.membership import is_address

if TYPE_CHECKING:
    _ParamType = click.ParamType[Any]
else:  # generic only in recent releases of click
    _ParamType = click.ParamType

Command = Callable[..., Any]

PATH = click.Path(path_type=Path, readable=False)


class _Parsed(_ParamType):
    """Unlike click's own type for a function, it shows the text of the ValueError and never the value."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _positive_duration(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("it must be longer than 0")
    return seconds


def _address(text: str) -> str:
    if text not in (AUTO, ""):
        split_address(text)
    return text


def _reachable(text: str) -> str:
    if text and not is_address(text):
        raise ValueError(f"{text!r} is not HOST:PORT")
    return text


def _kinds(text: str) -> frozenset[str]:
    from rankwatch.diagnosis.checks.kinds import KINDS

    kinds = frozenset(kind.strip() for kind in text.split(","))
    if unknown := kinds - {*KINDS, "any"}:
        raise ValueError(f"{min(unknown)!r} is not one of {', '.join(KINDS)} or any")
    # A job that has only become slower is ended only by those who ask for just that.
    return kinds | KINDS.keys() - {"slowdown"} if "any" in kinds else kinds


def _webhook_url(text: str) -> str:
    url = text.strip()  # a secret from a file often ends in a newline
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if not url or (is_web and url.isprintable() and " " not in url):
            return url
    raise ValueError("it is not an http:// or https:// URL. As a secret, it is not shown")


DURATION, DURATION_OR_0 = _Parsed("duration", _positive_duration), _Parsed("duration", parse_duration)
ADDRESS, _REACHABLE = _Parsed("host:port", _address), _Parsed("host:port", _reachable)
KIND_LIST = _Parsed("kinds", _kinds)


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    """An option that can also be given as RANKWATCH_<FLAG>."""
    variable = "RANKWATCH_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


def _all_of(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda so_far, each: each(so_far), reversed(decorators), command)


def _peer_listen(default: str) -> Callable[[Command], Command]:
    text = f"Where other hosts' sidecars report, such as 0.0.0.0:19401. `{AUTO}` opens it when needed."
    return option("--peer-listen", type=ADDRESS, default=default, help=text)


_TLS_MODE = click.Choice(["off", "on", "mutual"])
_lead = option(
    "--lead",
    type=_REACHABLE,
    default="",
    help="A sidecar with --peer-tls mutual that is to judge jobs in place of rank 0's.",
)
peers_of_run = _all_of(_peer_listen(AUTO), _lead)
peers_and_security = _all_of(
    _peer_listen(""),
    option(
        "--peer-advertise",
        type=_REACHABLE,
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
    type=DURATION,
    help="How long a job may make no progress while no rank waits. By default 6 times --stall-after,"
    " or 3 times the longest such pause that it came back from.",
)
report_dir = option(
    "--report-dir", type=PATH, help="Also write each incident, and each job's report, here as JSON."
)
notify = _all_of(
    option(
        "--webhook",
        type=_Parsed("url", _webhook_url),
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
