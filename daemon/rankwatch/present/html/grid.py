"""Lays an incident's sides out as ranks by sequence numbers, and marks the odd ones out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.present.text import name_ranks
from rankwatch.present.views.incident import is_named, name_hosts, of_job
from rankwatch.present.views.parts import given
from rankwatch.proto.v1.query_pb2 import Call, Incident, Side

MAX_ROWS = 16
MAX_EARLIER_COLUMNS = 4


class Column(NamedTuple):
    group: str
    sequence: int
    message: str = ""  # sends and receives are counted for each pair, apart from the group's collectives

    @property
    def name(self) -> str:
        number = f"#{self.sequence}" if self.sequence else ""
        return " ".join(given(self.message, number, self.group and f"in group {self.group[:12]}"))


class Cell(NamedTuple):
    column: Column
    title: str
    details: list[str]
    odd: bool


class Row(NamedTuple):
    ranks: str
    hosts: str
    named: bool
    cells: list[Cell]


@dataclass(frozen=True)
class Grid:
    columns: list[Column]
    rows: list[Row]
    essential: set[Column]  # a narrow screen leaves out the others


def sequence_grid(incident: Incident) -> Grid | None:
    sides = sorted(
        (side for side in incident.evidence.sides[:MAX_ROWS] if side.ranks), key=lambda s: min(s.ranks)
    )
    calls = [_calls(side) for side in sides]
    at_fault = {_column(side.call) for side in sides if side.HasField("call")}
    # How many calls ago each was made: sequence numbers give no order between groups.
    age = {column: len(own) - index for own in calls for index, column in enumerate(own)}
    earlier = sorted(age.keys() - at_fault, key=lambda column: (-age[column], column))
    columns = [*earlier[-MAX_EARLIER_COLUMNS:], *sorted(at_fault)]
    if not columns:
        return None
    named = [is_named(incident, side) for side in sides]
    rows = []
    for side, own, blamed in zip(sides, calls, named, strict=True):
        # Where every side is named, as in a tie, each is compared with all the others.
        others = [c for c, n in zip(calls, named, strict=True) if c is not own and (not n or all(named))]
        cells = []
        for column in columns:
            if call := own.get(column):
                state = call.state if call.state in ("pending", "failed") else ""
                details = given(call.arguments, call.call_site or "torch's own code", state)
                differs = _differs(call, [c[column] for c in others if column in c])
                cells.append(Cell(column, call.op, details, blamed and differs))
            else:
                awaited = column in at_fault and _is_awaited(incident, side, column)
                cells.append(Cell(column, "not reached" * awaited, [], blamed and awaited))
        rows.append(Row(name_ranks(side.ranks) + of_job(side.job), name_hosts(side.hosts), blamed, cells))
    odd = {cell.column for row in rows for cell in row.cells if cell.odd}
    return Grid(columns, rows, odd | (at_fault or {columns[-1]}))


def _column(call: Call) -> Column:
    message = f"{call.op} {call.arguments.rpartition(' ')[2]}" if call.op in ("send", "recv") else ""
    return Column(call.group, call.sequence, message)


def _calls(side: Side) -> dict[Column, Call]:
    made = [*side.recent, side.call] if side.HasField("call") else side.recent
    return {_column(call): call for call in made}


def _is_awaited(incident: Incident, side: Side, column: Column) -> bool:
    links = [link for link in incident.evidence.chain if _column(link.call) == column]
    if links:
        return set(side.ranks) <= {rank for link in links for rank in link.awaited}
    return not side.HasField("call")


def _differs(call: Call, others: list[Call]) -> bool:
    return bool(others) and all(_likeness(call) != _likeness(other) for other in others)


def _likeness(call: Call) -> tuple[str, ...]:
    return call.op, call.arguments, call.call_site
