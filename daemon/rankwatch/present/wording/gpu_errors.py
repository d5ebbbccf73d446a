"""What an error on a rank's own GPU points at, and what to do about it."""

from __future__ import annotations

from rankwatch.common.failures import FailureCode, is_contained_error, is_gpu_error, proves_faulty_hardware

_FIND_THE_KERNEL = "run with CUDA_LAUNCH_BLOCKING=1 to see the line that launched the kernel"
CONTAINED = "its GPU contained an error (CUDA error 226 or Xid 94), which can be a neighbour's doing"


def next_step(code: FailureCode | None, text: str, who: str) -> tuple[str, str] | None:
    """`points_at` and the advice. None for any other error."""
    if code is FailureCode.DEVICE and proves_faulty_hardware(text):
        return "hardware", f"Check the GPU of {who}: dmesg for Xid errors, and dcgmi diag."
    if is_contained_error(text):
        return "neither", (
            f"Look for a rank that failed or left just before {who}, on a GPU that NVLink joins to it, and in"
            " dmesg for Xids other than 94. This error alone is no reason to drain a host."
        )
    if code is FailureCode.DEVICE:
        return "neither", (
            f"A kernel's bug does this more often than a faulty GPU: {_FIND_THE_KERNEL}."
            f" If it comes back only on the GPU of {who}, check dmesg for Xid errors."
        )
    if code is not FailureCode.INVALID_USE or not is_gpu_error(text):
        return None
    if "device-side assert" in text:
        return "code", f"Read the failed assertion in the log of {who}, and {_FIND_THE_KERNEL}."
    if "device ordinal" in text:
        return "code", f"Compare the GPU that {who} asks for with those that CUDA_VISIBLE_DEVICES gives it."
    return "code", f"Fix the call that CUDA refused. Its traceback is in the log of {who}."
