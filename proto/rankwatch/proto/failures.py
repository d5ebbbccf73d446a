"""Sorts the error texts of torch, Gloo and NCCL into failure codes. Standard library only."""

from __future__ import annotations

import enum
import re


class FailureCode(enum.IntEnum):
    """The values of `FailureCode` in ingest.proto."""

    TIMEOUT = 1
    PEER_LOST = 2
    NETWORK = 3
    SYSTEM = 4
    DEVICE = 5
    OUT_OF_MEMORY = 6
    INVALID_USE = 7
    STORE = 8
    ABORTED = 9
    REMOTE = 10
    OTHER = 11
    COMMUNICATION = 12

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

# The first match wins. NCCL wraps a specific cause in a general error, so specific texts go first.
_PATTERNS = (
    (FailureCode.ABORTED, r"Received a dump signal"),
    (FailureCode.OUT_OF_MEMORY, r"CUDA (error: )?out of memory|Cuda failure( \d+)? 'out of memory'"),
    (FailureCode.DEVICE, r"uncorrectable (ECC|NVLink) error|an illegal memory access"),
    (
        FailureCode.INVALID_USE,
        r"ncclInvalidUsage|ncclInvalidArgument|Duplicate GPU detected|op\.preamble\.length <= op\.nbytes"
        r"|Detected mismatch between collectives",
    ),
    (
        FailureCode.NETWORK,
        r"NET/IB ?: Got completion from peer|NET/OFI Request .* completed with error|No route to host",
    ),
    (
        FailureCode.TIMEOUT,
        r"collective operation timeout|timed out in blocking wait|Timed out waiting \d+ ?ms"
        r"|Operation timed out|Application timeout caused pair closure"
        r"|(wait|client socket has) time(d )?out after \d+ ?ms"
        r"|Timed out after \d+ seconds waiting for clients",
    ),
    (FailureCode.STORE, r"DistStoreError|DistNetworkError|retr(ie|ei)ving ncclUniqueId"),
    (
        FailureCode.PEER_LOST,
        r"ncclRemoteError|Connection (closed|reset) by (remote )?peer|gloo.*(Broken pipe|Socket closed"
        r"|Connection refused)",
    ),
    (FailureCode.TIMEOUT, r"failed to pass monitoredBarrier"),
    (FailureCode.DEVICE, r"ncclUnhandledCudaError|CUDA error: "),
    (
        FailureCode.SYSTEM,
        r"ncclSystemError|unhandled system error|Error while creating shared memory segment",
    ),
    (FailureCode.ABORTED, r"NCCL communicator was aborted"),
    (FailureCode.COMMUNICATION, r"NCCL operation failed|ncclInternalError"),
)


def classify(text: str) -> FailureCode:
    return next((code for code, pattern in _PATTERNS if re.search(pattern, text)), FailureCode.OTHER)
