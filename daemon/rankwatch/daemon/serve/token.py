"""The token whose holder sees all jobs."""

from __future__ import annotations

import codecs
import errno
import hmac
import logging
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from rankwatch.common.limits import MAX_TEXT_CHARS
from rankwatch.common.text import printable
from rankwatch.daemon.settings import Settings, StartupError
from rankwatch.history.sinks import NO_SPACE

FILE_NAME = "http-token"
MIN_CHARS = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Token:
    value: bytes = field(repr=False)
    path: Path

    @property
    def whereabouts(self) -> str:
        return f"it is in the file {printable(str(self.path), MAX_TEXT_CHARS)} where the sidecar runs"

    def fits(self, offered: bytes) -> bool:
        return hmac.compare_digest(offered, self.value)


def read_token(settings: Settings) -> Token:
    """From the file that was named, or else from one in the state folder, which is made if need be."""
    path = settings.http_token_file or settings.state_dir / FILE_NAME
    try:
        # A sidecar that was killed as it wrote the file has left it empty.
        if settings.http_token_file is None and not (path.exists() and path.stat().st_size):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(f"{secrets.token_urlsafe(32)}\n")
        value = path.read_bytes().removeprefix(codecs.BOM_UTF8).strip()
    except OSError as error:
        if error.errno not in (*NO_SPACE, errno.EFBIG) and not settings.is_unattended:
            raise StartupError(f"cannot use the token file {path}: {error.strerror}") from error
        log.error("cannot use the token file %s: %s, so no token is accepted", path, error.strerror)
        return Token(secrets.token_urlsafe(32).encode(), path)
    if len(value) < MIN_CHARS:
        raise StartupError(f"the token in {path} is shorter than {MIN_CHARS} characters")
    log.info("the token that shows all jobs is in %s", path)
    return Token(value, path)
