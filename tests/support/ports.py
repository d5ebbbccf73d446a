"""Ports for the servers that tests start."""

import collections
import socket

MOST_HELD = 200  # far more than the servers of one test and its fixtures

_held = collections.deque()


def reserve_port():
    """A port that only a server which asks for it by number can take, also across its restarts.

    The kernel gives a port that is merely free to anyone who asks for port 0, as Gloo's ranks do all the
    time. It passes over a bound one, and SO_REUSEADDR still lets our server listen there.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _held.append(holder)
    if len(_held) > MOST_HELD:
        _held.popleft().close()
    return holder.getsockname()[1]
