"""The tests' side of fork_server.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.waiting import until


class ForkServer:
    def __init__(self, role, env):
        command = [sys.executable, str(Path(__file__).with_name("fork_server.py")), role]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env
        )

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


class ForkedProcess:
    """As much of a `Popen` as the tests use."""

    def __init__(self, server, **request):
        self._server, self.pid = server, server.ask(**request)

    def poll(self):
        return self._server.ask(pid=self.pid)

    def send_signal(self, number):
        self._server.ask(pid=self.pid, signal=number, group=False)

    def wait(self, timeout):
        until(lambda: self.poll() is not None, f"process {self.pid} to exit", timeout)
        return self.poll()
