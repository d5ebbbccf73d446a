"""Limits that both ends of a boundary must agree on. docs/limits.md lists them for users."""

MAX_WORLD_SIZE = 131_072
# A lead takes the details of this many ranks of a job at most, and screens the rest.
MAX_EXAMINED_RANKS = 2_048
MAX_GROUPS_PER_RANK = 1_024
MAX_LANES_PER_RANK = 4_096
MAX_EVENTS_PER_BATCH = 8_192
MAX_OPERATIONS_PER_GRAPH = 8_192
MAX_HARDWARE_EVENTS = 32  # of one rank
MAX_SUSPENSIONS = 16  # the latest of one rank, or of one host
MAX_MESSAGE_BYTES = 8 * 1024 * 1024
MAX_ANSWER_BYTES = 256 * 1024 * 1024

# A trainer leaves a heartbeat at least this often, and its relay looks at it and reports this often.
HEARTBEAT_SECONDS = 0.05
RELAY_LOOK_SECONDS = 0.1
# A message costs the sidecar as much as hundreds of events, so a rank in full flow reports this seldom.
FLOWING_BATCH_SECONDS = 0.5

MAX_LOSSES = 256  # ranks, and hosts, in a job's report
MAX_NAME_CHARS = 200
MAX_TEXT_CHARS = 2_000

MAX_THREADS_PER_INSPECTION = 32
MAX_FRAMES_PER_THREAD = 64
MAX_WORKER_STACKS = 4
# The longest that a lead takes to give a whole job's stacks.
STACKS_SECONDS = 15.0
# Of each sort, in a call path.
MAX_PATH_FRAMES = 16
MAX_TRACEBACK_FRAMES = 32
