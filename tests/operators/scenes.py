"""Simulated sidecars with something to show, and their pages on loopback."""

import asyncio
import contextlib
import threading
from pathlib import Path
from unittest import mock

from aiohttp import web

from rankwatch.daemon.serve import http
from rankwatch.daemon.serve.access import access_control
from rankwatch.daemon.serve.token import Token
from rankwatch.proto.v1.query_pb2 import Incident
from support.fleet import Fleet
from support.pace import step, steps
from support.sim import WALL, Host, Sim

LONG_WORD = "/checkpoints/" + "a_very_long_folder_name_" * 8


def job_of_each_kind():
    """Each job is named for how it does, but for `pretrain_gpt.py`, which hangs on rank 2."""
    host = Host()
    names = "finished", "crashed", "healthy", "frozen", "evaluating", "pretrain_gpt.py"
    jobs = {
        name: steps(
            Sim(host=host, name=name, port=29500 + index, first_pid=5000 + 10 * index), 6, compute=0.1
        )
        for index, name in enumerate(names[:2])
    }
    for relay in jobs["finished"].relays.values():
        relay.finish()
    jobs["crashed"][1].raise_and_exit(f"FileNotFoundError: {LONG_WORD}")
    host.advance(0.3)
    for rank in (0, 2, 3):
        jobs["crashed"][rank].start().fail("Connection closed by peer")
        jobs["crashed"][rank].raise_and_exit("RuntimeError: Connection closed by peer")
    for index, name in enumerate(names[2:], 2):
        jobs[name] = Sim(host=host, name=name, port=29500 + index, first_pid=5000 + 10 * index)
    for relay in jobs["frozen"].relays.values():
        relay.working = False
    for _ in range(10):
        for name in names[2:]:
            step(jobs[name], compute=0.1 * (name == "healthy"))
    jobs["evaluating"][0].expect("evaluation", 600)
    jobs["evaluating"].start([1, 2, 3])
    jobs["pretrain_gpt.py"].start([0, 1, 3])
    steps(jobs["healthy"], 50, compute=0.1)
    return host


def large_job_hung_on(rank, size=1000, hosts=125):
    fleet = steps(Fleet(size, hosts, name="pretrain_gpt.py").advance(0.5), 6, compute=0.1)
    fleet.start([other for other in range(size) if other != rank])
    return fleet.advance(4.5)


def idle_but_for(ranks):
    """Sixteen ranks on two hosts wait for a lock, which these hold."""
    fleet = steps(Fleet(16, 2).advance(0.5), 6, compute=0.1)
    for relay in fleet.relays.values():
        relay.working = False
    fleet.advance(13.5)
    for rank, relay in fleet.relays.items():
        relay.inspect("load.py:7" if rank in ranks else "lock.py:3", "train.py:9")
    return fleet.advance(1.5)


def past_incidents(count):
    return [
        Incident(
            id=f"{number:08x}",
            job=f"sweep-{number % 3}",
            kind="exited",
            severity="critical",
            summary=f"Rank 1 raised FileNotFoundError: {LONG_WORD}{number}.",
            culprits=[1],
            hosts=[f"node-{number:03}"],
            step=number,
            opened_at=WALL + number,
            closed_at=WALL + number + 1,
        )
        for number in range(count)
    ]


@contextlib.contextmanager
def served(host, prefix="/behind/a/proxy/", token=None):
    """Gives the address. Only paths with the prefix are served, so a link that drops it is not found."""
    app, access = web.Application(), access_control(Token((token or "").encode(), Path()), not token)
    app.add_subapp(prefix, http.make_app(host.sidecar, access))
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        with mock.patch.object(http, "read_clock", lambda: host.clock):
            yield f"http://127.0.0.1:{runner.addresses[0][1]}{prefix}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
