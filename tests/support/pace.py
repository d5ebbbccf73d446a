"""Steps of a simulated job, on one host or several."""

from rankwatch.history.owners import ADMINISTRATOR
from rankwatch.proto import ring
from rankwatch.proto.v1.query_pb2 import GetReportRequest
from support.sim import TICK


def step(sim, compute=0.2, late=None, transfer=0.0, **call):
    """`late` has the seconds by which some ranks come after the others. All are multiples of the tick."""
    late = late or {}
    sim.advance(compute)
    started, delay = [], 0
    for each in sorted({0, *late.values()}):
        sim.advance(each - delay)
        started += sim.start([rank for rank in sim.relays if late.get(rank, 0) == each], **call)
        delay = each
    sim.advance(transfer)
    for operation in started:
        operation.end(ring.WAITED)
        operation.relay.steps += 1


def steps(sim, count, **options):
    for _ in range(count):
        step(sim, **options)
    return sim


def report_of(sim, host=-1, **request):
    sim.advance(30 * TICK)
    return getattr(sim, "hosts", [sim.host])[host].sidecar.report(GetReportRequest(**request), ADMINISTRATOR)


def finish(sim):
    for relay in sim.relays.values():
        relay.finish()
    return sim.advance(4)
