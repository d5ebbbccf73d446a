"""Whether this process trains or serves."""

from __future__ import annotations

import os
import sys

from torch.optim import Optimizer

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
    return layout.MAY_SERVE if has_server and not _has_made_an_optimizer() else layout.TRAINING


def _has_made_an_optimizer() -> bool:
    """RL trainers import a server too, and generate before their first step.

    torch marks a class's `step` when the first of its kind is made.
    """
    classes: list[type] = [Optimizer]
    for each in classes:
        if getattr(vars(each).get("step"), "hooked", False) is True:
            return True
        classes += type.__subclasses__(each)
    return False
