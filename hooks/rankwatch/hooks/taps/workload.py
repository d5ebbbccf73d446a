"""Whether this process trains or serves."""

from __future__ import annotations

import os
import sys

from rankwatch.hooks.process.warn import warn_once
from rankwatch.proto import ring as layout

WORKLOAD_VARIABLE = "RANKWATCH_WORKLOAD"

_WORKLOADS = {"training": layout.TRAINING, "serving": layout.SERVING}
_SERVERS = "vllm", "sglang"


def chosen_workload() -> int | None:
    value = os.environ.get(WORKLOAD_VARIABLE, "").strip().lower()
    if value and value not in _WORKLOADS:
        warn_once("workload", f"{WORKLOAD_VARIABLE} is ignored: {value!r} is neither training nor serving")
    return _WORKLOADS.get(value)


def apparent_workload() -> int:
    has_server = any(sys.modules.get(name) is not None for name in _SERVERS)
    return layout.MAY_SERVE if has_server else layout.TRAINING
