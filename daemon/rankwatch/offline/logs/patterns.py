"""The wording of torch 2.1 to 2.16, NCCL, torchrun and Slurm."""

from __future__ import annotations

import re
from datetime import datetime, timedelta

from rankwatch.offline.logs.records import DEFAULT_GROUP, GroupName

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Timestamps of Kubernetes and other collectors differ from line to line, where the rest of a prefix does not.
COLLECTOR_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?")
RANK = re.compile(r"\[rank(\d{1,6})\]:")
TIME = re.compile(r"\b[IWEF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)\.|\[\d{4}-(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d),")
CPP_LINE = re.compile(r"\[[IWEF](?:\d{3,4} [\d:.]+)? \w+\.cpp:")
# Where a message begins that may follow another on one line.
MESSAGE_START = re.compile(rf"(?=\[rank\d+\]:)|(?<!\]:)(?={CPP_LINE.pattern})")

# `[PG ID 1 PG GUID 3(mesh_tp) Rank 0]`, `[PG GUID 3 Rank 0]`, `[PG 1 (mesh_tp) Rank 0]` or `[PG 1 Rank 0]`.
GROUP = re.compile(
    r"\[PG (?:ID \d+ )?(?:PG )?(GUID )?(\w{1,64}) ?(?:\(([^()\[\]]{0,200})\))? Rank (\d{1,6})\]"
)
TIMEOUT = re.compile(
    r"Rank (?P<place>\d{1,6})\] Watchdog caught collective operation timeout: WorkNCCL\("
    r"SeqNum=(?P<sequence>\d{1,18}), OpType=(?P<op>\w{1,64}),"
    r"(?: NumelIn=(?P<in>\d{1,18}), NumelOut=(?P<out>\d{1,18}),| TensorShape=[^=]{0,200},)?"
    r" Timeout\(ms\)=(?P<limit>\d{1,15})\)(?: ran for (?P<ran>\d{1,15}) m)?"
)
FAILED_WORK = re.compile(r"(?:NCCL work|at work|work sequence id): (\d{1,18})(?:, last enq| PG status)")
STATUS = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,20}),(?: last started work: [^,]{0,200},)?"
    r" last completed (?:NCCL )?work: (-?\d{1,20})(\.)?"
)
SIGNALLING_RANK = re.compile(r"collective timeout from +rank (\d{1,6}) and")
WATCHDOG_ENDED = re.compile(r"watchdog thread terminated with exception: (.+)")
STACK = "Stack trace of the failed collective:"
STACK_FRAME = re.compile(r"(?<!frame )#(\d{1,4}) (\S+) from (.+):(\d{1,9})\s*$")
NCCL2_TIMEOUT = re.compile(
    r"\[TC\]\[rank=(\d{1,6})\]\[name=(\w+)\] (Operation timed out after (\d{1,15}) ms)"
)
NCCL2_ABORT = re.compile(r"\[TC\]\[rank=(\d{1,6})\]\[name=(\w+)\] (Aborting process on rank \d+ due to .+)")

TRACEBACK = "Traceback (most recent call last):"
PYTHON_FRAME = re.compile(r' +File "(.+)", line (\d{1,9}), in (\S+)\s*$')
EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(_?[A-Z]\w*)(?::(?: (.*))?)?$")
EXCEPTION_NAME = re.compile(r"Error|Exception|Interrupt|Exit|Iteration")

LAUNCH = "Setting OMP_NUM_THREADS environment variable"
LAUNCHER_FAILED = re.compile(r"failed \(exitcode: -?\d+\) local_rank: (\d+) \(pid: (\d{1,9})\)")
LAUNCHER_PID = re.compile(r"\d\.\d+ +(\d{1,18}) \S*torch/")
RESTART = "will restart worker group"
CANCELLED = re.compile(r"Received \S+ death signal|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT ")
TABLE_ROOT = "Root Cause (first observed failure)"
TABLE_FIELD = re.compile(r"\b(host|rank|exitcode|traceback) +: (.*)")
TABLE_RANK = re.compile(r"(\d{1,6}) \(local_rank: (\d+)\)")
TABLE_EXIT = re.compile(r"(-?\d{1,4}) \(pid: (\d{1,9})\)")

NCCL_SIZE = re.compile(r"NCCL INFO .{0,80}\bn[rR]anks (\d{1,6}) .* - Init COMPLETE")
NCCL_WARNING = re.compile(r"\S{1,200}:\d+:\d+ \[\d+\] .{0,200}NCCL WARN .+")
SLURM_REMARK = re.compile(
    r"(?:srun|slurmstepd\S*): error: .*"
    r"(?:oom.kill|Out Of Memory|Killed|Segmentation fault|Bus error|[Nn]ode failure|CANCELLED AT).*"
)


def group_in(message: str) -> tuple[GroupName, int] | None:
    """And the rank's place in it."""
    if not (found := GROUP.search(message)):
        return None
    guid, name, description, place = found.groups("")
    if name == "0" or description == DEFAULT_GROUP.description:
        return GroupName(name, DEFAULT_GROUP.description), int(place)
    return GroupName(name, "" if description == "undefined" else description, bool(guid)), int(place)


def time_in(message: str) -> float | None:
    """torch prints no year, so it is the last time that there was such a date."""
    if not (found := TIME.search(message)):
        return None
    month, day, hour, minute, second = map(int, filter(None, found.groups()))
    latest = datetime.now() + timedelta(days=2)
    try:
        year = latest.year - ((month, day) > (latest.month, latest.day))
        return datetime(year, month, day, hour, minute, second).timestamp()
    except ValueError:
        return None
