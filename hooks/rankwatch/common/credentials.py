"""What a caller tells the sidecar of itself, as gRPC metadata. Its user id comes from the kernel."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
from pathlib import Path

from rankwatch.common.limits import MAX_NAME_CHARS

CONTAINER_KEY = "rankwatch-container"
NAMESPACE_KEY = "rankwatch-namespace"
TOKEN_KEY = "rankwatch-token-bin"
TOKEN_VARIABLE = "RANKWATCH_TOKEN"

_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_RESOLVER_FILE = "/etc/resolv.conf"
_NAMESPACE = r"[a-z0-9][-a-z0-9]*"

Metadata = tuple[tuple[str, str | bytes], ...]


@functools.cache
def own_metadata() -> Metadata:
    return (CONTAINER_KEY, _container_secret()), (NAMESPACE_KEY, kubernetes_namespace())


def kubernetes_namespace() -> str:
    """A pod need not have a service account's files, and its first search domain is its namespace's."""
    named = os.environ.get("POD_NAMESPACE", "")
    if not named and "KUBERNETES_SERVICE_HOST" in os.environ:
        searched = re.search(rf"^search\s+({_NAMESPACE})\.svc\.", _read(_RESOLVER_FILE), re.MULTILINE)
        named = _read(_NAMESPACE_FILE) or (searched[1] if searched else "")
    found = re.match(_NAMESPACE, named.strip())
    return found[0][:MAX_NAME_CHARS] if found else ""


def _container_secret() -> str:
    """Equal for all processes of a container, and made of what no other container can see.

    Runtimes mount /etc/hosts from a path that holds the random id of the pod or container. The number of a
    PID namespace is used again, so the start of its first process goes in too.
    """
    mounts = (line.split() for line in _read("/proc/self/mountinfo").splitlines())
    parts = [fields[3] for fields in mounts if fields[4:5] == ["/etc/hosts"]]
    parts += _read("/etc/machine-id"), _read("/proc/sys/kernel/random/boot_id")
    parts += _read("/proc/1/stat").rpartition(")")[2].split()[19:20]
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
