"""The standard library's C modules as they are before gevent or eventlet has put greenlets into them."""

from __future__ import annotations

import importlib.util
from typing import Any


def unpatched(name: str) -> Any:
    """A second copy of the module, which nobody else knows of and so nobody patches, earlier or later."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        raise ImportError(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
