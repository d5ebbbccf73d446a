"""What an error on a rank's own GPU points at, and what to do about it."""

from __future__ import annotations

from rankwatch.proto.failures import FailureCode, is_gpu_error, proves_faulty_hardware

_FIND_THE_KERNEL = "run with CUDA_LAUNCH_BLOCKING=1 to see the line that launched the kernel"


def next_step(code: FailureCode | None, text: str, who: str) -> tuple[str, str] | None:
    """`points_at` and the advice. None for any other error."""
    if code is FailureCode.DEVICE and proves_faulty_hardware(text):
        return "hardware", f"Check the GPU of {who}: dmesg for Xid errors, and dcgmi diag."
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
