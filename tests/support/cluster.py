"""Several real sidecars on loopback, each standing for a host."""

from support.ports import reserve_port
from support.sidecar import SidecarProcess
from support.waiting import until


class Cluster:
    def __init__(self, folder, start_ranks, stall_after="2s"):
        self._folder, self._start_ranks, self.stall_after = folder, start_ranks, stall_after
        self.sidecars, self._flags = [], []

    def __getitem__(self, host):
        return self.sidecars[host]

    def add(self, *flags, **options):
        name = f"host{len(self.sidecars)}"
        (self._folder / name).mkdir()
        self.sidecars.append(SidecarProcess(self._folder / name))
        self.sidecars[-1].stall_after = self.stall_after
        self._flags.append((f"--peer-listen=127.0.0.1:{reserve_port()}", f"--host-name={name}", *flags))
        return self.restart(-1, **options)

    def restart(self, host, **options):
        return self[host].start(*self._flags[host], **options)

    def start(self, program, host_of, **env):
        """`host_of` has the host of each rank."""
        while len(self.sidecars) <= max(host_of):
            self.add()
        own = [
            {
                "RANKWATCH_SOCKET": str(self[host].socket),
                "LOCAL_RANK": str(rank - host_of.index(host)),
                "LOCAL_WORLD_SIZE": str(host_of.count(host)),
            }
            for rank, host in enumerate(host_of)
        ]
        return self._start_ranks(program, size=len(host_of), own=own, **env)

    def hears(self, host, ranks):
        until(lambda: [job for job in self[host].jobs() if job["watched_ranks"] == ranks], f"{ranks} ranks")

    def close(self):
        for sidecar in self.sidecars:
            sidecar.stop()
        for sidecar in self.sidecars:
            assert "Traceback" not in sidecar.log, sidecar.log
