"""Reads what is typed into the overview's search box."""

from __future__ import annotations

import calendar
import datetime
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

MAX_SEARCH_CHARS = 200

_DAY_SECONDS = 86_400
_MAX_DAYS = 400  # of one record
# `calendar` would name them in the locale's language.
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "|".join(f"{name}|{name[:3]}" for name in _MONTHS)
_TERM = re.compile(
    rf"""(?:
        ranks?[ :=]*(?P<ranks>\d+(?:[-,]\d+)*)
        | step[ :=]*(?P<step>\d[\d,]*)
        | (?P<year>\d{{4}})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)
        | (?P<name>{_MONTH})\.?[ ]+(?P<after>\d\d?)(?:,?[ ]+(?P<year_after>\d{{4}}))?
        | (?P<before>\d\d?)[ ]+(?P<name_after>{_MONTH})(?:,?[ ]+(?P<year_last>\d{{4}}))?
    )[,.]?(?!\S) | \S+""",
    re.VERBOSE | re.ASCII,
)


class Record(NamedTuple):
    """An incident or a job, as a search sees it."""

    text: str
    ranks: Collection[int]  # that it names as culprits or suspects
    step: int | None
    since: float
    until: float


Term = Callable[[Record], bool]


def terms_of(search: str, now: float) -> list[Term]:
    """A record is found if all of them hold. Dates are in UTC, as on the page."""
    return [_term(match, now) for match in _TERM.finditer(search[:MAX_SEARCH_CHARS].casefold())]


def _term(match: re.Match[str], now: float) -> Term:
    word = match[0]
    if match["ranks"]:
        spans = [sorted(map(int, part.split("-"))) for part in match["ranks"].split(",")]
        return lambda record: any(span[0] <= rank <= span[-1] for rank in record.ranks for span in spans)
    if match["step"]:
        return lambda record: record.step == int(match["step"].replace(",", ""))
    if word in ("today", "yesterday"):
        day = now // _DAY_SECONDS - (word == "yesterday")
        return lambda record: record.since // _DAY_SECONDS <= day <= record.until // _DAY_SECONDS
    if day_text := match["day"] or match["after"] or match["before"]:
        name = match["name"] or match["name_after"]
        month = [each[:3] for each in _MONTHS].index(name[:3]) + 1 if name else int(match["month"])
        year = int(match["year"] or match["year_after"] or match["year_last"] or 0)
        return lambda record: (
            word in record.text
            or any(
                (each.month, each.day) == (month, int(day_text)) and year in (0, each.year)
                for each in _days(record)
            )
        )
    return lambda record: word in record.text


def _days(record: Record) -> Iterator[datetime.date]:
    if 0 <= record.since <= record.until < calendar.timegm((datetime.MAXYEAR, 1, 1, 0, 0, 0)):
        for day in range(int(record.since // _DAY_SECONDS), int(record.until // _DAY_SECONDS) + 1)[
            -_MAX_DAYS:
        ]:
            yield datetime.date(1970, 1, 1) + datetime.timedelta(day)
