"""Why an incident closes."""

import enum


class CloseReason(enum.Enum):
    """The values are those of `Incident.close_reason`."""

    JOB_ENDED = "job_ended"
    JOB_MOVED_ON = "job_moved_on"
    JOB_STOPPED = "job_stopped"
    JOB_SILENT = "job_silent"
    SILENCE_ENDED = "silence_ended"
    LEAD_TOOK_OVER = "lead_took_over"
