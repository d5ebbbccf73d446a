"""One GPU, through NVML. Any call may hang, so none is made on a thread that something waits for."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import pynvml

from rankwatch.client.relay.hardware.log import LOOKS_BETWEEN_COUNTERS, HardwareLog, Source
from rankwatch.proto.hardware import HardwareKind

CALL_SECONDS = 5.0
# NVML attaches to every GPU of the host as it starts.
_START_SECONDS = 60.0
_EVENT_WAIT_MS = 100
_LOST = {pynvml.NVML_ERROR_GPU_IS_LOST: "", 16: "needs a reset"}  # older bindings have no name for 16
# Idleness, set clocks and the power cap are ordinary.
_THROTTLING = {
    0x80: "power brake",
    0x40: "hardware thermal slowdown",
    0x20: "software thermal slowdown",
    0x08: "hardware slowdown",  # which the first two also set
}
_LINK_COUNTERS = {"recoveries": 1, "CRC errors": 3}
# Older bindings have no names for the fields and values below. Blackwell has these in place of the counters.
_LINK_FIELDS = {"recoveries": 215, "failed recoveries": 214}
_RECOVERY_ACTION_FIELD = 230
# Not 3, which asks only that peers stop their traffic, nor 5, which is about the IMEX domain.
_RECOVERY_ACTIONS = {1: "a reset", 2: "a reboot", 4: "a reset once drained", 6: "a bus reset", 7: "a reboot"}
# The member of the union that holds each type of whole number.
_VALUE_MEMBERS = {1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal"}


def count_gpus() -> int:
    """Raises OSError, with NVML's reason."""
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        raise OSError(str(error)) from error


class Gpu:
    """`wait_for_xid` and `look` are for a thread each, since an Xid may say why the other hangs."""

    def __init__(self, uuid: str, log: HardwareLog) -> None:
        self._log = log
        self._source = Source(uuid)
        self._deadlines: dict[int, float] = {}  # of the calls under way, by thread
        self._handle: Any = None
        self._event_set: Any = None
        self._counters: dict[object, int] = {}
        self._links: list[int] = []  # those that were up at the start
        self._throttled: deque[str] = deque(maxlen=3)
        self._throttled_by = ""
        self._recovery_action: int | None = None
        self._looks = 0

    def open(self) -> bool:
        """False where there is no NVML, or it does not know the GPU."""
        self._call(pynvml.nvmlInit, seconds=_START_SECONDS)
        self._handle = self._call(pynvml.nvmlDeviceGetHandleByUUID, self._source.device)
        if self._handle is None:
            return False
        self._source = Source(self._source.device, self._call(pynvml.nvmlDeviceGetIndex, self._handle))
        if (events := self._call(pynvml.nvmlEventSetCreate)) is not None:
            self._event_set = self._call(self._register, events)
        self._links = [link for link in range(pynvml.NVML_NVLINK_MAX_LINKS) if self._link_is_up(link)]
        return True

    @property
    def gives_xids(self) -> bool:
        return self._event_set is not None

    def check_deadlines(self) -> None:
        now = time.monotonic()
        is_late = any(deadline < now for deadline in list(self._deadlines.values()))
        self._log.set_state(HardwareKind.UNRESPONSIVE, self._source, is_late)

    def wait_for_xid(self) -> bool:
        """True if there was one, so that more may be waiting."""
        began = time.monotonic()
        event = self._call(pynvml.nvmlEventSetWait_v2, self._event_set, _EVENT_WAIT_MS)
        if event is None:  # a lost GPU fails the call at once, every time
            time.sleep(max(began + _EVENT_WAIT_MS / 1000 - time.monotonic(), 0))
            return False
        self._log.happened(HardwareKind.XID, self._source, xid=event.eventData & 0xFFFF_FFFF)
        return True

    def look(self, thoroughly: bool) -> None:
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if rise := self._rise(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrected):
            self._log.happened(HardwareKind.ECC, self._source, count=rise)
        self._look_at_recovery_action()
        self._look_at_clocks()
        if thoroughly or self._looks % LOOKS_BETWEEN_COUNTERS == 0:
            self._look_at_links()
        self._looks += 1

    def _look_at_recovery_action(self) -> None:
        """What the driver asked for at the first look is from before the job."""
        action = self._fields([(_RECOVERY_ACTION_FIELD, 0)]).get((_RECOVERY_ACTION_FIELD, 0))
        if action is None:
            return
        before, self._recovery_action = self._recovery_action, action
        if before is not None and action != before:
            for each, holds in ((before, False), (action, True)):
                if needs := _RECOVERY_ACTIONS.get(each):
                    self._log.set_state(HardwareKind.RESET_NEEDED, self._source, holds, needs)

    def _look_at_clocks(self) -> None:
        bits = self._call(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self._handle)
        if bits is None:  # drivers before 535
            bits = self._call(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, self._handle) or 0
        self._throttled.append(next((name for bit, name in _THROTTLING.items() if bits & bit), ""))
        # Throttling comes and goes: it begins with two looks out of three, and ends with none.
        reasons = list(filter(None, self._throttled))
        if len(reasons) >= 2 and not self._throttled_by:
            self._throttled_by = reasons[-1]
        if self._throttled_by:
            self._log.set_state(HardwareKind.THROTTLED, self._source, bool(reasons), self._throttled_by)
            self._throttled_by = self._throttled_by if reasons else ""

    def _look_at_links(self) -> None:
        states = {link: self._link_is_up(link) for link in self._links}
        if None not in states.values():
            self._log.set_state(HardwareKind.NVLINK_DOWN, self._source, not all(states.values()))
        for name, counter in _LINK_COUNTERS.items():
            rises = (self._rise(pynvml.nvmlDeviceGetNvLinkErrorCounter, n, counter) for n in self._links)
            if rise := sum(rises):
                self._log.happened(HardwareKind.NVLINK_ERRORS, self._source, name, count=rise)
        values = self._fields([(field, link) for field in _LINK_FIELDS.values() for link in self._links])
        for name, field in _LINK_FIELDS.items():
            if rise := sum(self._rise_to(key, value) for key, value in values.items() if key[0] == field):
                self._log.happened(HardwareKind.NVLINK_ERRORS, self._source, name, count=rise)

    def _fields(self, wanted: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
        """By field and link, those that the GPU has."""
        answers = self._call(pynvml.nvmlDeviceGetFieldValues, self._handle, wanted) if wanted else None
        return {
            key: getattr(answer.value, _VALUE_MEMBERS[answer.valueType])
            for key, answer in zip(wanted, answers or (), strict=False)
            if answer.nvmlReturn == pynvml.NVML_SUCCESS and answer.valueType in _VALUE_MEMBERS
        }

    def _link_is_up(self, link: int) -> bool | None:
        state = self._call(pynvml.nvmlDeviceGetNvLinkState, self._handle, link)
        return None if state is None else bool(state)

    def _register(self, events: Any) -> Any:
        pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    def _rise(self, function: Callable[..., int], *arguments: int) -> int:
        value: int | None = self._call(function, self._handle, *arguments)
        return 0 if value is None else self._rise_to((function, arguments), value)

    def _rise_to(self, key: object, value: int) -> int:
        """What a counter held at the first look is from before the job."""
        before, self._counters[key] = self._counters.get(key, value), value
        return max(value - before, 0)

    def _call(self, function: Callable[..., Any], *arguments: object, seconds: float = CALL_SECONDS) -> Any:
        """None if it fails, as it does wherever a GPU lacks the feature."""
        thread = threading.get_ident()
        self._deadlines[thread] = time.monotonic() + seconds
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            # The calls that have no handle fail in this way for any lost GPU of the host.
            if error.value in _LOST and arguments and arguments[0] is self._handle:
                self._log.set_state(HardwareKind.GPU_LOST, self._source, True, _LOST[error.value])
            return None
        finally:
            del self._deadlines[thread]
