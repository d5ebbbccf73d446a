"""A rank's own GPU error explains its failed operations, however long after them it gets out."""

import pytest

from support.evidence import named
from support.sidecar import verdict

pytestmark = [pytest.mark.fake_gpu, pytest.mark.only("nccl2")]


@pytest.mark.parametrize("seconds", ["0.3", "3"])
def test_the_error_of_an_abort_names_the_rank_whose_operation_had_failed_already(
    sidecar, start, tap, seconds
):
    if tap == "python":
        pytest.skip("only the native tap reads the error for which a process aborts")
    start("device_events.aborts_late", ABORT_SECONDS=seconds)
    incident = sidecar.incident(lambda found: found["culprits"])
    assert (verdict(incident), incident["points_at"]) == (("exited", [1], []), "neither")
    assert "an illegal memory access" in named(incident)["exception"]["text"]
