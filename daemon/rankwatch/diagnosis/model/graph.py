"""Who waits for whom, and where the waits end. All of it is linear in the size of the graph."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)


def layers(
    sources: Iterable[_Node], edges: Mapping[_Node, Iterable[_Node]], seen: set[_Node] | None = None
) -> Iterator[list[_Node]]:
    """The sources, then the nodes one edge away, and so on. Passes over those in `seen`, and adds to it."""
    seen = set() if seen is None else seen
    while layer := [node for node in dict.fromkeys(sources) if node not in seen]:
        seen.update(layer)
        yield layer
        sources = itertools.chain.from_iterable(edges.get(node, ()) for node in layer)


def reached(
    sources: Iterable[_Node], edges: Mapping[_Node, Iterable[_Node]], seen: set[_Node] | None = None
) -> list[_Node]:
    """Nearest first."""
    return list(itertools.chain.from_iterable(layers(sources, edges, seen)))


def ends(
    nodes: Collection[_Node],
    awaited: Mapping[_Node, Collection[_Node]],
    awaiting: Mapping[_Node, Collection[_Node]],
) -> Iterator[set[_Node]]:
    """Each node that waits for nothing, then each cycle with no way out. `nodes` has all that they await."""
    sinks = [node for node in nodes if not awaited.get(node)]
    yield from ({node} for node in sinks)
    explained = set(reached(sinks, awaiting))
    # A start waits for no earlier one, or it would have been reached from there. So the last is in a cycle
    # with no way out, and so is each before it that does not wait for a later one.
    seen = explained.copy()
    starts = [node for node in nodes if node not in seen and reached([node], awaiting, seen)]
    for start in reversed(starts):
        if reached([start], awaiting, explained):
            yield set(reached([start], awaited))
