"""Sorts the error texts of torch, Gloo and NCCL into failure codes. Standard library only."""

from __future__ import annotations

import enum
import re


class FailureCode(enum.IntEnum):
    """The class of an error."""

    TIMEOUT = 1
    PEER_LOST = 2
    NETWORK = 3
    SYSTEM = 4
    DEVICE = 5
    OUT_OF_MEMORY = 6
    INVALID_USE = 7
    STORE = 8
    ABORTED = 9
    REMOTE = 10  # another rank's error, handed on to this one
    OTHER = 11
    COMMUNICATION = 12  # NCCL reported an error in communication and no more, so its cause may be anywhere

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def comes_from_elsewhere(self) -> bool:
        """Such an error says nothing against the rank that reports it."""
        return self in _FROM_ELSEWHERE


_FROM_ELSEWHERE = frozenset(
    FailureCode[name]
    for name in ("TIMEOUT", "PEER_LOST", "NETWORK", "STORE", "ABORTED", "REMOTE", "COMMUNICATION")
)

_GPU_ERROR = r"(CUDA|HIP) error: |Cuda failure"
_FAULTY_HARDWARE = r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost"
_CONTAINED = r"access of peer GPU memory|cudaErrorContained|CUDA_ERROR_CONTAINED|Cuda failure 226\b"
_MISUSED_GPU = (
    r"device-side assert triggered|invalid device ordinal|invalid configuration argument"
    r"|invalid resource handle|no kernel image is available|when stream is capturing"
    r"|during capture|in a capturing stream|(CUDA|HIP) error: invalid (argument|value)"
)
SHARED_GPU = r"Duplicate GPU detected|Multiple Ranks are using the same GPU"

# The first match wins. NCCL wraps a specific cause in a general error, so specific texts go first.
_PATTERNS = (
    (FailureCode.ABORTED, r"Received a dump signal"),
    (
        FailureCode.OUT_OF_MEMORY,
        r"(CUDA|HIP) (error: )?out of memory|Cuda failure( \d+)? 'out of memory'|BLAS_STATUS_ALLOC_FAILED",
    ),
    (FailureCode.DEVICE, rf"{_FAULTY_HARDWARE}|{_CONTAINED}|an illegal memory access"),
    (
        FailureCode.INVALID_USE,
        rf"ncclInvalidUsage|ncclInvalidArgument|invalid (usage|argument) \(run with NCCL_DEBUG|{SHARED_GPU}"
        rf"|op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives|{_MISUSED_GPU}",
    ),
    (
        FailureCode.NETWORK,
        r"NET/IB\S* ?:.* Got (completion|CQE) (from peer|with error)|NET/OFI Request .* completed with error"
        r"|No route to host",
    ),
    (
        FailureCode.TIMEOUT,
        r"collective operation timeout|timed out in blocking wait|Timed out waiting \d+ ?ms"
        r"|[Oo]peration timed out|Work timed out during finalize|Application timeout caused pair closure"
        r"|(wait|client socket has) time(d )?out after \d+ ?ms"
        r"|Timed out after \d+ seconds waiting for clients|\bWait timeout|Timeout waiting for key",
    ),
    (FailureCode.STORE, r"DistStoreError|DistNetworkError|retr(ie|ei)ving ncclUniqueId"),
    (
        FailureCode.PEER_LOST,
        r"ncclRemoteError|remote process exited|Connection (closed|reset) by (remote )?peer"
        r"|gloo.*(Broken pipe|Socket closed|Connection refused)|connectFullMesh failed",
    ),
    (FailureCode.TIMEOUT, r"failed to pass monitoredBarrier"),
    (FailureCode.DEVICE, rf"ncclUnhandledCudaError|unhandled cuda error|{_GPU_ERROR}"),
    (
        FailureCode.SYSTEM,
        r"ncclSystemError|unhandled system error|Error while creating shared memory segment",
    ),
    (FailureCode.ABORTED, r"NCCL communicator was aborted"),
    (
        FailureCode.COMMUNICATION,
        r"NCCL operation failed|ncclInternalError|NCCL Async Error|report this issue to the NCCL",
    ),
)
_FROM_A_BACKEND = re.compile(r"gloo|nccl|c10d|^Dist\w*Error|monitoredBarrier", re.IGNORECASE)
_BOILERPLATE = re.compile(
    r"\A.{0,200}?watchdog thread terminated with exception: "
    r"|\n(Search for `|(CUDA|HIP) kernel errors might be|Exception raised from ).*",
    re.DOTALL,
)


def classify(text: str) -> FailureCode:
    return next((code for code, pattern in _PATTERNS if re.search(pattern, text)), FailureCode.OTHER)


def classify_exception(type_name: str, text: str, raised_in_c10d: bool = False) -> FailureCode:
    whole = f"{type_name}: {text}"
    code = classify(whole)
    # A dataset's lost connection to its server has the same words as a lost peer, but is this rank's own.
    if code.comes_from_elsewhere and not raised_in_c10d and not _FROM_A_BACKEND.search(whole):
        return FailureCode.OTHER
    return code


def is_gpu_error(text: str) -> bool:
    """It arose on the reporting rank's own GPU."""
    return re.search(_GPU_ERROR, text) is not None


def proves_faulty_hardware(text: str) -> bool:
    """Other GPU errors, an illegal address among them, are more often a kernel's."""
    return re.search(_FAULTY_HARDWARE, text) is not None


def is_contained_error(text: str) -> bool:
    """CUDA's error 226, which a GPU also gets when the memory of a peer that it reads goes away."""
    return re.search(_CONTAINED, text) is not None and not proves_faulty_hardware(text)


def without_boilerplate(text: str) -> str:
    """Less the watchdog's prefix, and torch's advice and C++ stack."""
    return _BOILERPLATE.sub("", text)


def read_abort_message(message: str) -> tuple[str, str]:
    """The exception's type and text."""
    type_name, _, text = message.partition("\n")
    return type_name.removeprefix("c10::"), without_boilerplate(text)
