"""The JSON that a webhook and a command get."""

from __future__ import annotations

import html
import json
from dataclasses import dataclass
from typing import Literal

from rankwatch.common.text import printable
from rankwatch.history.documents import to_document
from rankwatch.history.incidents.costs import length_of
from rankwatch.present.names import hosts_of
from rankwatch.present.text import count, duration, name_ranks
from rankwatch.present.wording.patience import learnt
from rankwatch.proto.v1.query_pb2 import Incident

MAX_LINE_CHARS = 900
MAX_BYTES = 256 * 1024
MAX_RANKS_WHEN_CUT = 1_024
_HOSTS_NAMED = 4

Event = Literal["opened", "sharpened", "closed"]


@dataclass(frozen=True)
class Notice:
    event: Event
    incident: Incident  # never changed, so other threads may read it
    number: int  # among those of its incident

    def slack_body(self) -> bytes:
        """Slack shows only the text, so it gets no stacks and no source lines."""
        return json.dumps(self._message()).encode() + b"\n"

    def body(self) -> bytes:
        incident = to_document(self.incident)
        notice = f"{self.incident.id}-{self.event}-{self.number}"
        document = self._message() | {"event": self.event, "notice": notice, "incident": incident}
        if len(json.dumps(document)) >= MAX_BYTES:
            incident["evidence"] = None
            for name in ("culprits", "suspects", "waiting"):
                del incident[name][MAX_RANKS_WHEN_CUT:]
        return json.dumps(document).encode() + b"\n"

    def text(self) -> str:
        """With &, < and > escaped, by which Slack marks mentions and links."""
        incident = self.incident
        what = f"{incident.kind} in {incident.job}"
        if self.event == "closed":
            lasted = f" after {duration(length_of(incident))}" if length_of(incident) >= 1 else ""
            limit = incident.evidence.learnt_limit_seconds
            lines = [f"Closed{lasted}, as {incident.closed_because}: {what}", incident.summary]
            lines += [learnt(limit)] if limit else []
        else:
            level = incident.severity.capitalize()
            start = level if self.event == "opened" else f"Update, {incident.severity}"
            step = f" at step {incident.step:,}" if incident.HasField("step") else ""
            lines = [f"{start}: {what}{step}{_blame(incident)}", incident.summary, incident.advice]
        lines.append(f"More: rankwatch explain {incident.id}")
        return html.escape("\n".join(printable(line, MAX_LINE_CHARS) for line in lines if line), quote=False)

    def _message(self) -> dict[str, object]:
        # Slack would take a job's * and _ for formatting, and fetch its links.
        return {"text": self.text(), "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def _blame(incident: Incident) -> str:
    if not incident.culprits and not incident.suspects:
        return ""
    hosts = hosts_of(incident)
    where = ", ".join(hosts) if len(hosts) <= _HOSTS_NAMED else count(len(hosts), "host")
    who = name_ranks(incident.culprits) if incident.culprits else f"perhaps {name_ranks(incident.suspects)}"
    return f", {who} on {where}" if hosts else f", {who}"
