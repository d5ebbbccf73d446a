"""Tells the user's code from the libraries under it, by where its files are. Standard library only."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import printable

# Also that of another Python, in dumps and logs.
_STANDARD_LIBRARY = re.compile(rf"^{re.escape(os.path.dirname(os.__file__))}/|/lib(64)?/python3\.\d+t?/")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_NEVER_THE_USERS = re.compile(
    r"^<(?!string>|stdin>|ipython-)"  # frozen modules and fx graphs
    r"|/torchinductor_[^/]*/|/rankwatch/hooks/|/(?:site|dist)-packages/(?:torch|typing_extensions)[/.]"
    r"|/torch/(?:_\w+|autograd|cuda|distributed|fx|multiprocessing|nn|optim|utils)[/.]"  # built from source
    r"|/[0-9a-z]{2}/c[0-9a-z]{51}\.py$"  # inductor's code, wherever its cache is
    r"|/bin/[^/.]+$"  # the script that pip writes for a package's command
)


def package_of(file: str) -> str | None:
    """The installed package that it belongs to. Empty for the user's file, None for torch's and Python's."""
    if _NEVER_THE_USERS.search(file):
        return None
    if installed := _INSTALLED.match(file):
        return installed[1]
    return None if _STANDARD_LIBRARY.search(file) else ""


def own_package(packages: Sequence[str | None]) -> str:
    """Of a stack, innermost first. A program that is itself installed is the outermost package in it."""
    return "" if "" in packages else next(filter(None, reversed(packages)), "")


def are_own(files: Sequence[str]) -> list[bool]:
    """For each file of a stack, innermost first."""
    packages = list(map(package_of, files))
    own = own_package(packages)
    return [package == own for package in packages]


def short_file(file: str, roots: Sequence[str] | None = None) -> str:
    """The part by which it is imported, which no other module has. Failing that, its folder and name."""
    if installed := _INSTALLED.match(file):
        return file[installed.start(1) :]
    folders = (os.path.join(root, "") for root in (sys.path if roots is None else roots) if root.strip("/"))
    root = max((folder for folder in folders if file.startswith(folder)), key=len, default="")
    return file[len(root) :] if root else "/".join(file.split("/")[-2:]).lstrip("/")


def call_site(short: str, line: int, function: str) -> str:
    return printable(f"{short[-MAX_NAME_CHARS // 2 :]}:{line} in {function}", MAX_NAME_CHARS)
