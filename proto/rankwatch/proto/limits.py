"""Limits that both ends of a boundary must agree on. docs/limits.md lists them for users."""

MAX_WORLD_SIZE = 131_072
MAX_GROUPS_PER_RANK = 1_024
MAX_LANES_PER_RANK = 4_096
MAX_EVENTS_PER_BATCH = 8_192
MAX_MESSAGE_BYTES = 8 * 1024 * 1024
MAX_ANSWER_BYTES = 256 * 1024 * 1024

# A message costs the sidecar as much as hundreds of events, so a rank in full flow reports this seldom.
FLOWING_BATCH_SECONDS = 0.5

MAX_NAME_CHARS = 200
MAX_TEXT_CHARS = 2_000

MAX_THREADS_PER_INSPECTION = 32
MAX_FRAMES_PER_THREAD = 64
