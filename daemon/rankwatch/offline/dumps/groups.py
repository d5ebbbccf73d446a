"""Tells apart the groups of a job. Disjoint ones can share a name, as `split_group` makes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rankwatch.offline.dumps.records import Dump


class GroupKey(NamedTuple):
    name: str
    variant: int  # among the groups of that name. -1 if no dump lists its members


class GroupTable:
    def __init__(self, dumps: Iterable[Dump]) -> None:
        self.configs: dict[GroupKey, tuple[str, tuple[int, ...]]] = {}
        self._variants: dict[str, dict[tuple[int, ...], GroupKey]] = defaultdict(dict)
        self._keys: dict[tuple[Dump, str], GroupKey] = {}
        for dump in dumps:
            for name, (description, members) in dump.groups.items():
                if members:
                    variants = self._variants[name]
                    key = variants.setdefault(members, GroupKey(name, len(variants)))
                    self._keys[dump, name], self.configs[key] = key, (description, members)

    def key(self, dump: Dump, name: str) -> GroupKey:
        if (dump, name) not in self._keys:
            listed = (key for members, key in self._variants[name].items() if dump.rank in members)
            self._keys[dump, name] = next(listed, GroupKey(name, -1))
        return self._keys[dump, name]

    def highest_member(self) -> int:
        return max((max(members) for _, members in self.configs.values()), default=-1)
