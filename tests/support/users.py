"""Commands as other Unix users, and in a container that lasts."""

import contextlib
import os
import subprocess

import psutil
import pytest

from support.containers import CONTAINER
from support.sidecar import RANKWATCH

ALICE, BOB, SERVICE = 20_001, 20_002, 19_400

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def as_user(uid, reads_all_files=True):
    """Python and the clone may lie in folders that only root can enter. No sidecar looks at capabilities."""
    capabilities = "+dac_read_search" if reads_all_files else "-all"
    switch = f"setpriv --reuid={uid} --regid={uid} --clear-groups"
    return (*switch.split(), f"--inh-caps={capabilities}", f"--ambient-caps={capabilities}")


def output_of(inside, *command, **env):
    done = subprocess.run(
        [*inside, *map(str, command)],
        capture_output=True,
        text=True,
        timeout=150,
        env=os.environ | env,
        cwd="/",
    )
    return done.stdout + done.stderr


def ask(inside, *arguments, **env):
    return output_of(inside, *RANKWATCH, *arguments, **env)


@contextlib.contextmanager
def container():
    """Gives the prefix of commands that run in it."""
    with subprocess.Popen([*CONTAINER, "sh", "-c", "echo; read _"], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        (first,) = psutil.Process(holder.pid).children()
        yield "nsenter", f"--target={first.pid}", "--pid", "--mount"
