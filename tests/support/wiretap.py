"""A stand-in for the sidecar that keeps what relays send, to see the events themselves."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc

from rankwatch.common.addresses import grpc_target
from rankwatch.proto import ring
from rankwatch.proto.v1 import ingest_pb2 as ingest
from rankwatch.proto.v1.ingest_pb2_grpc import add_IngestServiceServicer_to_server
from support.waiting import until

_ENDINGS = {getattr(ring, name): name for name in ("END", "FAILED", "REFUSED", "UNOBSERVED")}
_OF_REPLAYS = {getattr(ring, name): name for name in dir(ring) if name.startswith("REPLAY_")}


class Wiretap:
    def __init__(self, socket):
        self.batches = defaultdict(list)
        self.server = grpc.server(ThreadPoolExecutor(8))
        add_IngestServiceServicer_to_server(self, self.server)
        self.server.add_insecure_port(grpc_target(socket))
        self.server.start()

    def Report(self, requests, context):
        rank = next(requests).hello.placement.rank
        yield ingest.ReportResponse(welcome={"run": "0" * 16})
        for request in requests:
            self.batches[rank].append(request.batch)
            yield ingest.ReportResponse(acknowledgement={"batch": request.batch.number})

    def everything(self, rank):
        """All the rank's batches as one, once it has ended."""
        until(
            lambda: self.batches[rank] and self.batches[rank][-1].HasField("end"), f"the end of rank {rank}"
        )
        whole = ingest.Batch()
        for batch in self.batches[rank]:
            whole.MergeFrom(batch)
        return whole

    def replays(self, rank):
        """The kind, lane, sequence number and detail of their events."""
        events = self.everything(rank).events
        rows = zip(events.kinds, events.lanes, events.sequences, events.details, strict=True)
        return sorted((_OF_REPLAYS[kind], *rest) for kind, *rest in rows if kind in _OF_REPLAYS)

    def operations(self, rank):
        """Each with its lane, sequence, signature, ending and failure, in the order of their starts."""
        whole = self.everything(rank)
        defined = {each.id: each for each in (*whole.signatures, *whole.failures)}
        events, operations, latest = whole.events, [], {}
        columns = (
            events.lanes,
            events.sequences,
            events.references,
            events.details,
            events.flags,
            events.times_ns,
        )
        for kind, lane, sequence, reference, detail, flags, time_ns in zip(
            events.kinds, *columns, strict=True
        ):
            if kind == ring.START:
                latest[lane, sequence] = operation = SimpleNamespace(
                    lane=whole.lanes[lane], sequence=sequence, signature=defined[reference], step=detail
                )
                vars(operation).update(start_flags=flags, started_ns=time_ns, pending=[], ending=None)
                vars(operation).update(failure=None, backend_sequence=None)
                operations.append(operation)
            elif kind == ring.PENDING:
                latest[lane, sequence].pending.append(flags)
            elif kind != ring.TIMED and kind not in _OF_REPLAYS:
                operation = latest[lane, sequence]
                operation.ending = _ENDINGS[kind]
                operation.failure, operation.backend_sequence = defined.get(reference), detail
                operation.end_flags, operation.seconds = flags, (time_ns - operation.started_ns) / 1e9
        return [each for each in operations if each.lane.backend not in ("", ring.SETUP_BACKEND)]
