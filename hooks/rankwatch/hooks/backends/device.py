"""Which GPU a rank uses."""

from __future__ import annotations

import os
from typing import Any

import torch

from rankwatch.common.limits import MAX_NAME_CHARS
from rankwatch.common.text import printable


def describe_gpu(device: torch.device) -> dict[str, Any] | None:
    """The fields of the Device message, for the device of a tensor.

    The tensor shows that its context exists already, and torch keeps the properties once it has read them.
    """
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return {
        "device": str(device),
        "uuid": f"GPU-{properties.uuid}",
        "name": printable(properties.name, MAX_NAME_CHARS),
        "may_be_shared": os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "") not in ("", "0")
        or bool(os.environ.get("NCCL_HOSTID")),  # NCCL looks for a shared GPU only among ranks of one host
    }
