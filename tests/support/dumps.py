"""Writes Flight Recorder dumps in the form that NCCL's have."""

import json
import pickle

START_NS = 1_800_000_000 * 10**9


class Recording:
    """Groups are numbered in the order given. Every rank has finished `history` collectives on each."""

    def __init__(self, size, groups=(), history=100, start=0, skew=3600):
        """It begins `start` seconds after the usual time. Each host's clock is `skew` from the next."""
        self.size, self.start, self.skew = size, start, skew
        self.groups = [list(range(size)), *groups]
        self.entries = [[] for _ in range(size)]
        self.counters = {(rank, n): [0, 0] for n, members in enumerate(self.groups) for rank in members}
        for number, members in enumerate(self.groups):
            for _ in range(history + 17 * number if history else 0):
                self.collective(members, number, retired=True)

    def collective(self, ranks, group=0, name="all_reduce", retired=False, elements=8):
        for rank in ranks:
            self.counters[rank, group][0] += 1
            self._add(rank, group, name, retired, elements)

    def message(self, rank, op, peer, group=0, retired=False):
        self.counters[rank, group][1] += 1
        self._add(rank, group, self._message_name(rank, op, peer, group), retired)

    def batch(self, rank, messages, group=0, retired=False):
        self.counters[rank, group][1] += 1
        for op, peer in messages:
            self._add(rank, group, self._message_name(rank, op, peer, group), False)
        self._add(rank, group, "coalesced", retired)

    def document(self, rank, only_active=True, keep=2000):
        mine = [number for number, members in enumerate(self.groups) if rank in members]
        statuses = {}
        for entry in self.entries[rank]:
            if not entry["is_p2p"] or not self._is_in_batch(rank, entry):
                number = entry[
                    "p2p_seq_id"
                    if entry["is_p2p"] or "coalesced" in entry["profiling_name"]
                    else "collective_seq_id"
                ]
                status = statuses.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
                status["last_enqueued_collective"] = number
                if entry["retired"]:
                    status["last_completed_collective"] = number
        return {
            "version": "2.10",
            "pg_config": {
                str(n): {"name": str(n), "desc": _description(n), "ranks": str(self.groups[n])} for n in mine
            },
            "pg_status": statuses,
            "entries": [e for e in self.entries[rank][-keep:] if not (only_active and e["retired"])],
        }

    def write(self, folder, name="trace_{rank}", **options):
        for rank in range(self.size):
            path = folder / name.format(rank=rank, host=rank // 2, local=rank % 2, next=rank + 1)
            document = self.document(rank, **options)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                json.dumps(document).encode() if name.endswith(".json") else pickle.dumps(document, 2)
            )
        return folder

    def _is_in_batch(self, rank, entry):
        later = self.entries[rank][entry["record_id"] :]
        return any(
            "coalesced" in e["profiling_name"] and e["p2p_seq_id"] == entry["p2p_seq_id"] for e in later
        )

    def _message_name(self, rank, op, peer, group):
        members = self.groups[group]
        return f"{op} {members.index(rank)}{'->' if op == 'send' else '<-'}{members.index(peer)}"

    def _add(self, rank, group, name, retired, elements=8):
        record = len(self.entries[rank])
        self.entries[rank].append(
            {
                "record_id": record,
                "pg_id": [n for n, members in enumerate(self.groups) if rank in members].index(group),
                "process_group": (str(group), _description(group)),
                "collective_seq_id": self.counters[rank, group][0],
                "p2p_seq_id": self.counters[rank, group][1],
                "profiling_name": f"nccl:{name}",
                "is_p2p": name.startswith(("send", "recv")),
                "time_created_ns": START_NS + record * 1000 + (self.start + rank // 2 * self.skew) * 10**9,
                "input_sizes": [[elements]],
                "output_sizes": [[elements]],
                "input_dtypes": ["Float"],
                "state": "scheduled",
                "retired": retired,
                "timeout_ms": 600_000,
                "frames": [{"name": "step", "filename": "/job/train.py", "line": 7}],
            }
        )


def _description(number):
    return "undefined" if number else "default_pg"
