"""The facts in an incident's JSON, so that a test need not read its sentences."""


def call_of(incident, rank):
    """The call that this rank made where the fault shows, or None."""
    (side,) = (side for side in incident["evidence"]["sides"] if rank in side["ranks"])
    return side.get("call")


def place(incident, rank=0):
    """That call's op, and its group's name."""
    return call_of(incident, rank)["op"], incident["evidence"]["group"]


def named(incident):
    """What is known of the first culprit, or else of the first suspect."""
    return incident["evidence"]["ranks"][0]


def waits(incident):
    links = incident["evidence"]["chain"]
    return [(link["waiters"], link["awaited"], link["call"]["op"], link["call"]["group"]) for link in links]
