"""Whatever a check can find has words."""

from rankwatch.diagnosis.checks.doubt import Doubt
from rankwatch.diagnosis.checks.finding import Finding
from rankwatch.diagnosis.checks.signs import Sign
from rankwatch.present.wording.doubts import REASONS
from rankwatch.present.wording.findings import words_for
from rankwatch.present.wording.remedies import REMEDIES


def sorts_of(base):
    return [each for sort in base.__subclasses__() for each in sorts_of(sort)] or [base]


def test_every_sort_of_finding_has_its_own_wording():
    sorts = [each for each in sorts_of(Finding) if each.__module__.startswith("rankwatch.")]
    assert len(sorts) > 20 and [each for each in sorts if each not in words_for.registry] == []


def test_every_doubt_has_a_reason_and_every_sign_a_remedy():
    assert REASONS.keys() == set(Doubt) and REMEDIES.keys() == set(Sign)
    assert all(each.format(who="rank 1", call="that call").endswith(".") for each in REMEDIES.values())
