"""Tells the user's code from the libraries under it. Standard library only."""

from __future__ import annotations

import os
import re

from rankwatch.proto.limits import MAX_NAME_CHARS
from rankwatch.proto.text import printable

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_LIBRARY = re.compile(
    r"^<(?!string>|stdin>)"  # frozen modules and fx graphs
    r"|/torchinductor_[^/]*/|/rankwatch/hooks/"
    r"|/(?:site|dist)-packages/(?:torch|lightning|lightning_fabric|lightning_utilities|pytorch_lightning"
    r"|accelerate|typing_extensions)[/.]"
    r"|/torch/(?:_\w+|autograd|cuda|distributed|fx|multiprocessing|nn|optim|utils)[/.]"  # built from source
    r"|/[0-9a-z]{2}/c[0-9a-z]{51}\.py$"  # inductor's code, wherever its cache is
)


def is_library(file: str) -> bool:
    if file.startswith(_STANDARD_LIBRARY) and not _INSTALLED.search(file):
        return True
    return _LIBRARY.search(file) is not None


def call_site(file: str, line: int, function: str) -> str:
    return printable(f"{os.path.basename(file)}:{line} in {function}", MAX_NAME_CHARS)
