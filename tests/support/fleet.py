"""A simulated job on several hosts, whose sidecars' cores exchange real summaries and orders."""

from rankwatch.daemon.cluster.lead.leadership import NotLedHere
from support.sim import TICK, Host, Sim


class Fleet(Sim):
    """The first host leads. Each host's clock is an hour from the next."""

    def __init__(self, size, hosts, **options):
        self.hosts = [Host(now=1000.0 + 3600 * index, peer_listen="127.0.0.1:1") for index in range(hosts)]
        self.bytes_sent = 0
        self.has_sent_details = False
        self.cut_off = set()  # hosts that cannot reach the lead
        self._streams = {}
        super().__init__(size, host=self.hosts[0], **options)
        for host in self.hosts[1:]:
            host.jobs.append(self)
        for rank, relay in self.relays.items():
            relay.batch.membership.secret = "secret"
            relay.batch.membership.lead_addresses.append("127.0.0.1:1")
            relay.run.job.expected.add(rank)
            for name in (name for name, members in self.groups.items() if rank in members):
                relay.use(name)

    def host_of(self, rank):
        return self.hosts[rank * len(self.hosts) // self.size]

    def advance(self, seconds):
        for _ in range(round(seconds / TICK)):
            # Stamps move a clock on by a little, and no host may drift from the others.
            latest = max(host.now - 3600 * index for index, host in enumerate(self.hosts))
            for index, host in enumerate(self.hosts):
                host.now = latest + 3600 * index
                host.tick()
            for index, host in enumerate(self.hosts):
                if index not in self.cut_off:
                    self._exchange(host)
                self.host.ever_blamed |= host.ever_blamed
        return self

    def reconnect(self):
        """The hosts that were cut off come back on new streams."""
        for index in self.cut_off:
            for reporter in self.hosts[index].sidecar.reporters():
                del self._streams[reporter]
        self.cut_off = set()
        return self

    def _exchange(self, host):
        lead = self.hosts[0]
        for reporter in host.sidecar.reporters():
            if reporter not in self._streams:
                try:
                    self._streams[reporter] = lead.sidecar.leadership.admit(
                        reporter.begin_stream(host.now), lead.now
                    )
                except NotLedHere:  # a real host tries again too
                    continue
            led, stream = self._streams[reporter]
            summary = reporter.summary(host.now)
            self.bytes_sent += summary.ByteSize()
            self.has_sent_details |= bool(summary.details)
            lead.sidecar.take_summary(led, stream, summary, lead.now)
            if orders := lead.sidecar.orders(led, stream, lead.now):
                reporter.take_orders(orders, host.now)

    @property
    def incidents(self):
        return self.hosts[-1].incidents
