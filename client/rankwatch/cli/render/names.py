"""A job's name in a terminal."""

from __future__ import annotations

import os

from rankwatch.history.owners import full_name, is_known
from rankwatch.proto.credentials import kubernetes_namespace
from rankwatch.proto.v1.owner_pb2 import Owner


def job_name(job: str, owner: Owner) -> str:
    """With its owner, unless that is the reader."""
    is_own = owner.uid == os.geteuid() and (not owner.namespace or owner.namespace == kubernetes_namespace())
    return job if is_own or not is_known(owner) else full_name(job, owner)
