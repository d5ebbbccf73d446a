"""The variable that switches the hooks on. Every `import torch` loads this, so it stays this small."""

from __future__ import annotations

from collections.abc import Mapping

SWITCH_VARIABLE = "RANKWATCH"


def is_switched_on(environment: Mapping[str, str]) -> bool:
    return environment.get(SWITCH_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")
