"""What a GPU or a port has reported, and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.diagnosis.checks.hardware import JoinedEvent
from rankwatch.diagnosis.model.hardware import NVLINK_XIDS, HardwareEvent
from rankwatch.present.text import count, duration, sentence
from rankwatch.proto.hardware import HardwareKind

_XID_NAMES = {
    13: "a graphics engine exception",
    31: "a memory page fault",
    43: "a fault in the application",
    45: "a cleanup after an error or a kill",
    48: "a double-bit ECC error",
    62: "a halted micro-controller",
    63: "a remapped memory row",
    64: "a failure to remap a memory row",
    68: "a video decoder exception",
    74: "an NVLink error",
    79: "fallen off the bus",
    92: "many single-bit ECC errors",
    94: "a contained memory error",
    95: "an uncontained memory error",
    109: "a context switch timeout",
    119: "a timeout of its GSP firmware",
    120: "an error of its GSP firmware",
    140: "an unrecovered ECC error",
    **dict.fromkeys(NVLINK_XIDS, "an NVLink error"),
}


def told(joined: JoinedEvent) -> str:
    unused = ", and is not known to have carried the job's traffic" * joined.event.unused
    return sentence(f"{_device(joined)} {_what(joined)}{unused}")


def clause(causes: Sequence[JoinedEvent], gpu_is_subject: bool) -> str:
    """With `gpu_is_subject`, the summary has named the GPU already."""
    first = causes[0]
    others = len({(each.host, each.event.device) for each in causes}) - 1
    noun = "more port" if first.rank is None else "more GPU"
    more = f", and {count(others, noun)} reported {'faults' if others > 1 else 'a fault'}" if others else ""
    return f"{'it' if gpu_is_subject else _device(first)} {_what(first)}{more}"


def advice(causes: Sequence[JoinedEvent]) -> str:
    first, hosts = causes[0], {each.host for each in causes}
    event, host = first.event, first.host
    if event.kind.is_of_a_port and len(hosts) > 1:
        return f"Ports of {len(hosts):,} hosts failed together, so check the switch that they share."
    if event.kind.is_of_a_port:
        return f"Check the cable and the switch port of {event.device} on {host}. Restart without that host."
    gpu = f"{'the GPU' if event.gpu_index is None else f'GPU {event.gpu_index}'} of {host} ({event.device})"
    if event.kind is HardwareKind.THROTTLED:
        return f"Check the cooling and the power supply of {gpu}, or move the job off that host."
    if first.points_at == "code":
        return (
            f"A kernel's bug usually causes Xid {event.xid}: run with CUDA_LAUNCH_BLOCKING=1 or"
            f" compute-sanitizer to find it. Suspect {gpu} only if it comes back there alone."
        )
    return f"Drain {host} and restart the job without it. Then reset {gpu} or reboot, and run dcgmi diag."


def _device(joined: JoinedEvent) -> str:
    event = joined.event
    if joined.rank is None:
        return f"port {event.device} of {joined.host}"
    index = "" if event.gpu_index is None else f", GPU {event.gpu_index}"
    return f"rank {joined.rank}'s GPU ({joined.host}{index})"


def _what(joined: JoinedEvent) -> str:
    event, before = joined.event, joined.seconds_before
    if before is None:
        return _happening(event)
    when = (
        "at that time" if abs(before) < 1 else f"{_span(abs(before))} {'earlier' if before > 0 else 'later'}"
    )
    is_back = event.kind is HardwareKind.PORT_DOWN and not event.ongoing
    named = event.kind is HardwareKind.XID and event.xid in _XID_NAMES
    return f"{_happening(event)}{',' * named} {when}{' and came back' * is_back}"


def _span(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 10 else duration(seconds)


def _happening(event: HardwareEvent) -> str:
    name = _XID_NAMES.get(event.xid)
    return {
        HardwareKind.XID: f"logged Xid {event.xid}" + (f", {name}" if name else ""),
        HardwareKind.ECC: f"had {count(event.count, 'uncorrected ECC error')}",
        HardwareKind.GPU_LOST: "began to need a reset" if event.detail else "was lost to its driver",
        HardwareKind.RESET_NEEDED: f"began to need {event.detail}",
        HardwareKind.NVLINK_DOWN: "lost an NVLink",
        HardwareKind.NVLINK_ERRORS: f"counted NVLink {event.detail} ({event.count:,})",
        HardwareKind.THROTTLED: f"{'is' if event.ongoing else 'was'} throttled ({event.detail})",
        HardwareKind.UNRESPONSIVE: "stopped answering NVML",
        HardwareKind.PORT_DOWN: "went down",
        HardwareKind.PORT_ERRORS: f"counted {event.detail} ({event.count:,})",
    }[event.kind]
