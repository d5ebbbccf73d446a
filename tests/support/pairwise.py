"""A case runs on each tap and on each NCCL backend, but not on all four combinations of them.

The conformance tests hold the taps equal on each backend. Which tap goes with which backend alternates from
case to case, and `--full-matrix` runs them all.
"""

import zlib
from collections import defaultdict

AXES = "tap", "backend"


def leave_out_repeats(config, items):
    by_function = defaultdict(lambda: defaultdict(list))
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if set(AXES) <= params.keys() and not item.get_closest_marker("full_matrix"):
            case = repr([value for name, value in params.items() if name not in AXES])
            by_function[item.path.name + item.originalname][case].append(item)
    repeats = {
        item
        for function, cases in by_function.items()
        for turn, combinations in enumerate(cases.values(), zlib.crc32(function.encode()))
        for item in combinations
        # With fewer, the case has one tap or one backend, or was asked for by name.
        if len(combinations) == 4 and _is_crossed(**item.callspec.params) == turn % 2
    }
    config.hook.pytest_deselected(items=list(repeats))
    items[:] = [item for item in items if item not in repeats]


def _is_crossed(tap, backend, **_):
    return (tap == "native") != (backend == "nccl2")
