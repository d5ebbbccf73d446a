"""Runs one job on each tap, and compares their events."""

import re
from collections import Counter

from rankwatch.proto.v1 import ingest_pb2 as ingest
from support.wiretap import Wiretap

ROUNDS = 15
TAP_IN_TORCHS_STACK = re.compile(r"#1 (kernel|wrapper) from .*")  # printed at a timeout on NCCL


def run_on_both_taps(stack, start, folder, program, size=2, rank=0, finish=None, **env):
    wires, jobs = {}, {}
    for tap in ("python", "native"):
        wires[tap] = Wiretap(folder / f"{tap}.sock")
        stack.callback(lambda wire=wires[tap]: wire.server.stop(None).wait())
        jobs[tap] = start(program, size=size, socket=folder / f"{tap}.sock", RANKWATCH_TAP=tap, **env)
    for tap, ranks in jobs.items():
        finish(ranks, wires[tap]) if finish else ranks.succeed()
        assert "rankwatch" not in TAP_IN_TORCHS_STACK.sub("", ranks.logs()), ranks.logs()
    seen = {tap: wire.operations(rank) for tap, wire in wires.items()}
    assert list(map(what_must_agree, seen["native"])) == list(map(what_must_agree, seen["python"]))
    return seen, jobs


def what_must_agree(operation):
    signature = ingest.Signature()
    signature.CopyFrom(operation.signature)
    signature.ClearField("id")
    failure = operation.failure.code if operation.failure else None
    return (
        operation.lane,
        operation.sequence,
        signature,
        operation.step,
        operation.start_flags,
        operation.ending,
        failure,
        operation.backend_sequence,
    )


def calls_in_python(jobs, rank=0):
    return {tap: ranks.result(rank) for tap, ranks in jobs.items()}


def endings(seen):
    return Counter(each.ending for each in seen["native"])
