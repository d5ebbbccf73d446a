import gc

import pytest

from rankwatch.daemon.sources import runs
from rankwatch.daemon.sources.relay.definitions import MAX_DEFINITION_BYTES
from rankwatch.daemon.sources.validation import Malformed, PastLimit
from rankwatch.diagnosis.model.snapshot import Job
from support.sim import Host, Relay, Sim


def names(host):
    return [run.name for run in host.sidecar.runs.current()]


def test_a_restart_is_a_new_run_that_takes_the_name():
    first = Sim().together(times=9)
    for relay in first.relays.values():
        relay.die(-9)
    second = Sim(host=first.advance(0.1).host).together()
    assert second[0].run is not first[0].run and names(first.host) == ["train"]
    assert second.advance(5).host.incidents == []


def initialise_again(first, **options):
    return Sim(3, host=first.host, port=2, earlier_rendezvous=first.rendezvous, **options)


def assert_is_the_next_run(first, second):
    earlier, later = first[0].run, second[1].run
    assert first.host.sidecar.runs.current() == [later] and later.name == earlier.name == "train"
    assert earlier.job.is_superseded and not earlier.job.is_reinitialised
    assert later.job.is_reinitialised and not later.job.is_superseded and later.earlier_run == earlier.id


def test_a_second_initialisation_takes_the_name_before_the_first_is_heard_to_end():
    first = Sim().together()
    assert_is_the_next_run(first, initialise_again(first))


def test_a_second_initialisation_takes_the_name_through_a_process_that_the_first_has_not_heard_of():
    first = Sim(watched=[0])
    announced = first.host.stamp()
    second = initialise_again(first.advance(0.1), watched=[1])
    Relay(first, 1, announced_ns=announced)
    assert_is_the_next_run(first, second)


def test_a_first_initialisation_that_is_heard_of_last_leaves_the_name_to_the_second():
    host = Host()
    announced = host.stamp()
    host.advance(0.1)
    second = Sim(3, host=host, port=2, earlier_rendezvous=Sim().rendezvous)
    assert_is_the_next_run(Sim(host=host, announced_ns=announced), second)


def test_a_job_that_initialised_twice_is_followed_by_its_restart():
    second = initialise_again(Sim().together())
    for each in second.host.jobs:
        for relay in each.relays.values():
            relay.die(-9)
    restart = Sim(host=second.advance(0.1).host, first_pid=7000)
    assert second.host.sidecar.runs.current() == [restart[0].run] and names(second.host) == ["train"]


def test_jobs_of_one_rank_at_one_address_keep_their_names_when_one_initialises_again():
    first = Sim(1)
    twin = Sim(1, host=first.host, first_pid=7000)
    again = Sim(1, host=first.host, port=2, first_pid=7000, earlier_rendezvous=twin.rendezvous)
    assert first.host.sidecar.runs.current() == [first[0].run, again[0].run]
    assert names(first.host) == ["train", "train-2"]


def test_a_restarted_rank_does_not_fill_a_gap_in_the_try_before():
    first = Sim(3, watched=[0, 1])
    first[0].die(1)
    first[1].die(1)
    second = Sim(3, host=first.advance(0.1).host, watched=[2, 0, 1])
    assert len({relay.run for relay in second.relays.values()} - {first[0].run}) == 1
    assert len(first[0].run.feeds) == 2


def test_a_slow_relay_joins_a_run_that_seemed_over():
    sim = Sim(2, watched=[0])
    announced = sim.host.stamp()
    sim[0].finish()
    assert sim.advance(3)[0].run.ended_at
    late = Relay(sim, 1, announced_ns=announced)
    assert late.run is sim[0].run and late.run.ended_at is None


def test_two_jobs_of_one_name_are_kept_apart():
    first = Sim().together(times=3)
    Sim(host=first.host, port=29501).together("barrier")
    assert names(first.advance(5).host) == ["train", "train-2"] and first.host.incidents == []


def test_an_ended_job_is_kept_for_five_minutes():
    sim = Sim(1)
    sim[0].finish()
    assert names(sim.advance(299).host) == ["train"]
    assert names(sim.advance(3).host) == []


def test_a_forgotten_job_is_freed_without_pythons_own_collections():
    def snapshots():
        return sum(type(each) is Job and each.stall_after == 4321 for each in gc.get_objects())

    host = Host(stall_after=4321)
    sim = Sim(2, host=host).together()
    for rank in (0, 1):
        sim[rank].finish()
    host.advance(1)
    host.jobs.clear()
    del sim
    gc.disable()
    try:
        assert snapshots() == 1
        host.advance(302)
        assert snapshots() == 0
    finally:
        gc.enable()


def test_a_job_whose_relays_all_vanish_ends_and_closes_its_incident():
    sim = Sim(2)
    sim[0].start()
    sim.advance(3)
    for relay in sim.relays.values():
        relay.silent = True
        relay.feed.close(sim.host.now)
    assert not sim.advance(31).incident.open and sim[0].run.ended_at


def test_a_rank_on_another_clock_is_judged_on_ours():
    sim = Sim(2)
    ours = sim.host.stamp
    sim.host.stamp = lambda: ours() + 3600 * 10**9
    for relay in sim.relays.values():
        relay.connect()
    sim[0].start()
    assert sim.advance(1.9).incidents == []
    assert sim.advance(0.3).verdict == ("absent", [1], [])


def test_a_restarted_sidecar_carries_an_incident_on_or_closes_it():
    sim, gone = Sim(), Sim(name="gone")
    for each in (sim, gone):
        each.start([0, 1, 3])
    before = sim.advance(3).incident
    sim.host = Host(stored=[before, gone.advance(3).incident], now=sim.host.now + 5)
    sim.host.jobs.append(sim)
    for relay in sim.relays.values():
        relay.connect()
    sim.advance(32)
    assert [(each.job, each.open) for each in sim.host.incidents] == [("gone", False), ("train", True)]
    assert sim.incident.id == before.id


def test_the_limits_on_jobs_and_ranks():
    host = Host()
    jobs = [Sim(1, host=host, port=port, name=f"job{port}") for port in range(runs.MAX_RUNNING_JOBS)]
    with pytest.raises(PastLimit, match="running jobs on one sidecar are more than the limit of 256"):
        Sim(1, host=host)
    jobs[0][0].finish()
    host.tick()
    with pytest.raises(PastLimit, match="ranks on one sidecar are more than the limit of 1,024"):
        Sim(2_000, host=host)


def test_a_long_job_with_sizes_that_never_repeat_leaves_little_behind():
    sim = Sim(2)
    for batch in range(40):
        for step in range(1_000):
            sim.together(elements=batch * 1_000 + step)
        sim.advance(0.1)
    feed = sim[0].feed
    assert len(list(feed.rank.tracks[0].operations())) <= 128 and sim.incidents == []
    assert len(sim[0].stream.definitions.signatures) <= MAX_DEFINITION_BYTES / 128


def test_a_second_live_source_writes_to_a_rank_until_it_is_done_or_refused():
    class Source:
        def __init__(self, feed, refusal=None):
            self.feed, self._refusal = feed, refusal

        def look(self, now):
            if self._refusal and self.feed.rank.watched:
                raise self._refusal
            self.feed.rank.blind_spots.append("seen by another source")
            return False

    sim = Sim(2).together()
    sim.host.sidecar.sources += Source(sim[0].feed), Source(sim[1].feed, PastLimit("too much"))
    assert sim.advance(1)[0].feed.rank.blind_spots == ["seen by another source"]
    assert not sim[1].feed.rank.watched and sim.host.sidecar.sources == [sim[0].stream]
    sim[0].finish()
    assert sim.advance(0.1).host.sidecar.sources == []


def test_a_hardware_event_of_no_known_kind_is_refused():
    sim = Sim(1)
    sim[0].batch.hardware.events.add(kind="unheard of")
    with pytest.raises(Malformed, match="no known kind"):
        sim.advance(0.1)
