"""Lays out who waits for whom: waiters on the left, and the end of the chain on the right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import networkx

from rankwatch.common.text import printable
from rankwatch.present.text import ranges
from rankwatch.proto.v1.query_pb2 import Incident, Link

MAX_LINKS = 12
MAX_BOXES = 24

BOX_WIDTH, BOX_HEIGHT = 210, 52
_COLUMN_STEP, _ROW_STEP = BOX_WIDTH + 64, BOX_HEIGHT + 34
_MARGIN, _DIP = 4, 36
_LABEL_CHARS = 28

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    x: int
    y: int
    title: str
    detail: str
    named: bool


@dataclass(frozen=True)
class Graph:
    boxes: list[Box]
    arrows: list[str]  # SVG paths
    width: int
    height: int
    partial: bool
    box_size: tuple[int, int] = BOX_WIDTH, BOX_HEIGHT


def wait_graph(incident: Incident) -> Graph | None:
    chain = incident.evidence.chain
    links = chain[-MAX_LINKS:]
    named = {*incident.culprits, *incident.suspects}
    sets = _alike(links, named)
    if not sets:
        return None
    shown = sorted(sets, key=lambda ranks: ranks[0] not in named)[:MAX_BOXES]
    waits: networkx.DiGraph[Ranks] = networkx.DiGraph()
    waits.add_nodes_from(shown)
    for link in links:
        waiters, awaited = set(link.waiters), set(link.awaited)
        waits.add_edges_from(
            (a, b) for a in shown if a[0] in waiters for b in shown if b[0] in awaited and a != b
        )
    boxes = {
        ranks: Box(
            _MARGIN + column * _COLUMN_STEP,
            _MARGIN + row * _ROW_STEP,
            printable(f"{'rank' if len(ranks) == 1 else 'ranks'} {ranges(ranks, 3)}", _LABEL_CHARS),
            printable(_doing(ranks[0], links, incident), _LABEL_CHARS),
            ranks[0] in named,
        )
        for column, members in enumerate(_columns(waits, named))
        for row, ranks in enumerate(sorted(members))
    }
    dips = any(boxes[b].x - boxes[a].x != _COLUMN_STEP for a, b in waits.edges)
    return Graph(
        list(boxes.values()),
        [_arrow(boxes[a], boxes[b]) for a, b in waits.edges],
        max(box.x for box in boxes.values()) + BOX_WIDTH + _MARGIN,
        max(box.y for box in boxes.values()) + BOX_HEIGHT + (_DIP if dips else _MARGIN),
        partial=len(chain) > len(links) or len(sets) > len(shown),
    )


def _alike(links: Sequence[Link], named: set[int]) -> list[Ranks]:
    """Ranks that play the same part in every wait share a box, so a thousand waiters are one."""
    parts: defaultdict[int, set[tuple[int, str]]] = defaultdict(set)
    for index, link in enumerate(links):
        for part, ranks in (("waits", link.waiters), ("awaited", link.awaited)):
            for rank in ranks:
                parts[rank].add((index, part))
    sets = defaultdict(list)
    for rank, played in sorted(parts.items()):
        sets[rank in named, frozenset(played)].append(rank)
    return [tuple(ranks) for ranks in sets.values()]


def _columns(waits: networkx.DiGraph[Ranks], named: set[int]) -> list[list[Ranks]]:
    """A cycle is cut where it leaves a named rank, which thus comes last."""
    forward: networkx.DiGraph[Ranks] = networkx.DiGraph()
    forward.add_nodes_from(waits)
    for waiter, awaited in sorted(waits.edges, key=lambda edge: edge[0][0] in named):
        if not networkx.has_path(forward, awaited, waiter):
            forward.add_edge(waiter, awaited)
    return list(networkx.topological_generations(forward.reverse()))[::-1]


def _doing(rank: int, links: Sequence[Link], incident: Incident) -> str:
    if link := next((link for link in links if rank in link.waiters), None):
        return f"in {link.call.op}" + (f", group {link.call.group}" if link.call.group else "")
    if any(each.placement.rank == rank and each.departure for each in incident.evidence.ranks):
        return "has left" if incident.open else "had left"
    return "has not arrived" if incident.open else "had not arrived"


def _arrow(start: Box, end: Box) -> str:
    if end.x - start.x == _COLUMN_STEP:
        x, y, end_y = start.x + BOX_WIDTH, start.y + BOX_HEIGHT // 2, end.y + BOX_HEIGHT // 2
        middle = (x + end.x) // 2
        return f"M{x},{y} C{middle},{y} {middle},{end_y} {end.x},{end_y}"
    # Any other arrow would cross boxes, and passes below them.
    x, end_x = start.x + BOX_WIDTH // 3, end.x + 2 * BOX_WIDTH // 3
    low = max(start.y, end.y) + BOX_HEIGHT + _DIP
    return f"M{x},{start.y + BOX_HEIGHT} C{x},{low} {end_x},{low} {end_x},{end.y + BOX_HEIGHT}"
