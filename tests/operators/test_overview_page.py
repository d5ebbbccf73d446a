"""The page of all jobs, as text. test_browser.py looks at it in Chromium."""

import html
import json
import re
import time
import urllib.error
import urllib.parse

import pytest

from operators import scenes
from operators.pages import cards, fetch, overview, words_of
from rankwatch.daemon.serve.overview import watched_jobs
from rankwatch.daemon.serve.search import Selection, choose
from rankwatch.history.owners import ADMINISTRATOR, Caller
from rankwatch.present.html import overview_page
from rankwatch.present.html.heat_map import MAX_SQUARES, RankView, heat_map
from rankwatch.present.html.overview import WatchedJob
from rankwatch.present.terminal import listings, top
from rankwatch.present.terminal.drawing import show
from rankwatch.present.views.conditions import Condition
from rankwatch.proto import ring
from rankwatch.proto.v1.attempt_pb2 import Attempt
from rankwatch.proto.v1.query_pb2 import GetSidecarResponse, Job
from support.fleet import Fleet
from support.pace import steps
from support.sim import Host, Sim
from support.waiting import until


def test_each_job_reads_as_it_does_and_the_running_ones_come_first():
    host = scenes.job_of_each_kind()
    found = {card.job.name: card for card in cards(host)}
    assert [(name, card.view.condition.name) for name, card in found.items()] == [
        ("pretrain_gpt.py", "HUNG"),
        ("frozen", "FROZEN"),
        ("evaluating", "PAUSED"),
        ("healthy", "RUNNING"),
        ("crashed", "CRASHED"),
        ("finished", "FINISHED"),
    ]
    assert len({condition.sign for condition in Condition}) == len(Condition.__members__)
    assert found["pretrain_gpt.py"].map.states == {
        "culprit": "rank 2 on node-0",
        "waiting": "ranks 0-1,3 on node-0",
    }
    assert found["frozen"].map.states == {"no progress": "ranks 0-3 on node-0"}
    assert found["crashed"].map.states == {"culprit": "rank 1 on node-0", "ended": "ranks 0,2-3 on node-0"}
    still = {
        each.job.name: each.still_seconds for each in watched_jobs(host.sidecar, host.clock, ADMINISTRATOR)
    }
    assert still["frozen"] == pytest.approx(5, abs=1.1) and still["healthy"] < 1
    card = overview(host).partition(f'id="job-{found["healthy"].job.run}"')[2].partition("</dl>")[0]
    # It has made 60 steps, and the account is up to 1.5 s behind.
    made, step_time, _ = re.findall("<dd>(.*?)</dd>", card)
    assert 45 <= int(made) <= 60 and step_time == "100 ms"
    assert found["pretrain_gpt.py"].view.incidents[0].step == "step 10"


def test_a_long_step_is_not_frozen_and_a_hang_that_is_over_leaves_no_culprit():
    sim = steps(Sim(host=Host(stall_after=2.0)), 6, compute=4.0).advance(3.5)
    assert cards(sim.host)[0].view.condition is Condition.RUNNING
    waiting = sim.start([0, 1, 3])
    assert cards(sim.advance(4).host)[0].view.condition is Condition.HUNG
    for operation in [*waiting, sim[2].start()]:
        operation.end()
    (card,) = cards(sim.train(8).host)
    assert card.view.condition is Condition.RUNNING and list(card.map.states) == ["running"]


def test_a_job_in_a_long_checkpoint_is_paused():
    sim = steps(Sim(), 6, compute=0.1)
    for relay in sim.relays.values():
        relay.batch.checkpoints.add(
            time_ns=sim.host.stamp(), thread="MainThread", operation="save", phase="write"
        )
    assert cards(sim.advance(5).host)[0].view.condition is Condition.PAUSED
    assert "In a checkpoint." in overview(sim.host)


def test_the_lead_maps_all_ranks_and_a_member_says_that_it_does_not():
    fleet = scenes.large_job_hung_on(21, size=32, hosts=4)
    lead, member = fleet.hosts[0], fleet.hosts[1]
    assert cards(lead)[0].map.states == {
        "culprit": "rank 21 on node-2",
        "waiting": "ranks 0-20,22-31 on 4 hosts",
    }
    assert cards(member)[0].map.states == {"culprit": "rank 21 on node-2", "waiting": "ranks 0-20,22-31"}
    assert "leads the job, and sees 32 of 32 ranks" in overview(lead)
    assert "sees only its own 8 of 32 ranks" in overview(member)


def test_a_late_rank_on_another_host_is_darkest_on_the_lead_and_unknown_elsewhere():
    fleet = steps(Fleet(24, 3).advance(0.5), 12, compute=0.1, late={20: 0.3})
    lead, member = (card.map for (card,) in map(cards, fleet.hosts[:2]))
    shaded = [
        (host, each.number, each.shade) for host, all in lead.hosts.items() for each in all if each.shade
    ]
    assert shaded == [("node-2", 20, 3)] and lead.costliest[0].startswith("rank 20 on node-2")
    assert member.states == {"running": "ranks 8-15 on node-1", "unknown": "ranks 0-7,16-23"}
    fleet.cut_off.add(2)
    assert cards(fleet.advance(1.8).hosts[0])[0].map.states["silent"] == "ranks 16-23 on node-2"


def test_a_huge_job_keeps_its_culprit_in_a_bounded_map():
    ranks = [RankView(n, f"node-{n // 8}", "culprit" if n == 9001 else "waiting") for n in range(16_384)]
    (squares,) = heat_map(ranks, 60).hosts.values()
    assert len(squares) == MAX_SQUARES
    assert [each.title for each in squares if each.state == "culprit"] == [
        "ranks 9000-9007 on node-1125: culprit"
    ]


def test_paging_and_search_reach_every_incident():
    stored = scenes.past_incidents(130)
    stored[3].open = True

    def listed(address):
        text, _ = fetch(root + address)
        older = re.search('id="older" href="(.*?)"', text)
        rest = listed(html.unescape(older[1])) if older else []
        return [int(each, 16) for each in re.findall('href="incidents/(.*?)"', text)] + rest

    with scenes.served(Host(stored=stored)) as root:
        assert listed("") == [3, *range(129, 3, -1), 2, 1, 0]
        assert listed("?q=SWEEP-1+exited") == listed("?job=sweep-1") == list(range(127, 0, -3))
        assert listed("?q=node-007") == [7] and listed("?q=nothing") == []
        assert listed("?page=999") == [5, 4, 2, 1, 0]
        with pytest.raises(urllib.error.HTTPError, match="400"):
            fetch(f"{root}?page=last")


def test_every_link_works_behind_a_prefix_and_a_saved_page_stands_alone():
    host = scenes.job_of_each_kind()
    with scenes.served(host) as root:
        seen, addresses = {}, [root]
        while addresses:
            if (address := addresses.pop()) not in seen:
                seen[address] = fetch(address)
                links = re.findall('href="(.*?)"', seen[address][0])
                addresses += (
                    urllib.parse.urljoin(address, html.unescape(x)).partition("#")[0] for x in links
                )
    pages = {address: text for address, (text, headers) in seen.items() if "html" in headers["Content-Type"]}
    assert sum("/report?job=" in address for address in pages) == 6
    assert all("As of 2027-01-15" in text for address, text in pages.items() if "/report" not in address)
    (closed,) = (each for each in host.incidents if not each.open)
    saved, headers = seen[f"{root}incidents/{closed.id}?save=true"]
    assert headers["Content-Disposition"] == f'attachment; filename="incident-{closed.id}.html"'
    assert re.search(r"closed 2027-01-15 [\d:]+ UTC as the job ended", saved)
    assert not re.search(r'href="|src="|<script|script-src|@import|refresh', saved)


def test_a_job_that_is_forgotten_keeps_a_link_to_its_report():
    attempt = Attempt(run="old", job="yesterday", state="failed", steps=1234, until=Host().clock.wall)
    with scenes.served(Host(attempts=[attempt])) as root:
        assert re.search(
            r'crashed</span>\s*<a href="report\?job=old">yesterday.*step 1,234', fetch(root)[0], re.S
        )
        assert json.loads(fetch(f"{root}api/v1/report?job=yesterday")[0])["steps"] == 1234


def test_started_survives_a_restart_of_the_sidecar(sidecar, start):
    start("healthy.trains", size=2).reach("warm")

    def started():
        """Once both ranks count, since either may have started first."""
        until(lambda: [job["watched_ranks"] for job in sidecar.jobs()] == [2], "both ranks")
        joined_at = time.time()
        until(lambda: sidecar.jobs()[0]["last_progress_at"] > joined_at, "new progress")
        return sidecar.jobs()[0]["started_at"], re.search("Started (.*?) UTC", sidecar.get("/"))[1]

    before = started()
    sidecar.stop()
    sidecar.start()
    assert started() == (pytest.approx(before[0], abs=0.01), before[1])


def test_a_jobs_link_shows_no_other_owners_job_of_that_name():
    host = Host()
    for index, user in enumerate(("alice", "bob")):
        caller = Caller(uid=20001 + index, user=user)
        Sim(host=host, caller=caller, first_pid=5000 + 10 * index).together().start([0, 1, 3])
    host.advance(3)
    with scenes.served(host) as root:
        links = set(re.findall(r'href="(\?job=.*?)"', fetch(root)[0]))
        pages = [fetch(root + link)[0] for link in sorted(links)]
    by_owner = sorted(host.incidents, key=lambda each: each.owner.user)
    assert [set(re.findall('href="incidents/(.*?)"', page)) for page in pages] == [
        {each.id} for each in by_owner
    ]
    assert [page.count('id="job-') for page in pages] == [1, 1]


def test_a_crash_that_opens_no_incident_has_its_rank_and_reason():
    sim = steps(Sim(3), 10)
    sim[0].finish(), sim[2].finish()
    sim.advance(2)[1].raise_and_exit("OSError: disk full")
    assert sim.advance(4).incidents == []
    assert "Rank 1 raised OSError: disk full." in overview(sim.host)
    with scenes.served(Host(attempts=list(sim.host.sidecar.registry.attempts))) as root:
        for address in ("", "?q=rank+1+crashed", "report"):
            assert "ank 1 raised OSError: disk full." in fetch(root + address)[0]


def test_a_rank_that_fails_after_destroying_its_groups_has_its_exit_code():
    sim = steps(Sim(2), 10)
    sim[0].finish(), sim[1].leave("DESTROYED")
    sim.advance(2)[1].die(3)
    assert "Rank 1 destroyed its groups and then exited with code 3." in overview(sim.advance(4).host)


def test_search_understands_ranks_dates_and_the_pages_words():
    host = scenes.job_of_each_kind()
    jobs, attempts = (
        [*watched_jobs(host.sidecar, host.clock, ADMINISTRATOR)],
        [*host.sidecar.registry.attempts],
    )

    def found(words):
        page = choose(Selection(q=words), "", False, jobs, host.incidents, attempts, host.clock.wall)
        return sorted(each.kind for each in page.incidents), sorted(each.name for each in page.earlier)

    assert found("Rank 1") == found("crashed") == found("crash rank=1") == (["exited"], ["crashed"])
    assert found("rank 2") == found("hung") == found("hang") == (["absent"], ["pretrain_gpt.py"])
    assert found("ranks 1-2")[0] == ["absent", "exited"] and found("step 6")[0] == ["exited"]
    for day in ("2027-01-15", "2027/1/15", "Jan 15", "15 january 2027", "today", "2027-01"):
        assert (found(day)[0], len(found(day)[1])) == (["absent", "exited"], 6)
    for words in (
        "rank 0",
        "rank 12",
        "2027-01-16",
        "jan 1",
        "jan 15, 2026",
        "yesterday",
        "2027-13-45",
        "([",
    ):
        assert found(words) == ([], [])


def test_paging_reaches_every_earlier_job_and_a_filter_hides_no_running_job_silently():
    wall = Host().clock.wall
    attempts = [
        Attempt(run=f"r{n}", job=f"old-{n}", state="finished", started_at=wall - n, until=wall)
        for n in range(25)
    ]
    with scenes.served(steps(Sim(host=Host(attempts=attempts)), 3).host) as root:
        listed, address = [], ""
        while address is not None:
            text, _ = fetch(root + address)
            listed += re.findall(r'id="earlier-r(\d+)"', text)
            older = re.search('id="earlier-older" href="(.*?)"', text)
            address = html.unescape(older[1]) if older else None
        assert listed == list(map(str, range(25)))
        filtered = words_of(fetch(f"{root}?job=old-3")[0])
    assert "No job of that name is running. 1 other job is." in filtered and "No job is" not in filtered


EVALUATE = {"name": "evaluate", "line": "train.py:88", "ranks": [0], "rank_count": 1}


@pytest.mark.parametrize(
    ("errand", "work", "word", "said"),
    [
        (
            EVALUATE,
            "computing",
            "paused",
            "ranks 1-2 wait for evaluate (train.py:88) on rank 0, which has computed for 12 s",
        ),
        (EVALUATE, "", "paused", "on rank 0, where no work is seen (12 s so far)"),
        (
            EVALUATE | {"rank_count": 3},
            "compiling",
            "paused",
            "on all ranks, which have been compiling for 12 s",
        ),
        ({"name": "waiting for requests"}, "requests", "paused", "it waits for requests (12 s so far)"),
        ({}, "", "frozen", "no work has been seen for 12 s"),
    ],
)
def test_status_top_and_the_page_say_who_waits_for_what(capsys, errand, work, word, said):
    pause = {"errand": errand, "work": work, "seconds": 12}
    job = Job(name="a", state="running", world_size=3, steps=9, last_progress_at=88, pause=pause)
    show(listings.status(GetSidecarResponse(), [job], [], 100))
    status = capsys.readouterr().out
    show(top.screen(top.Sample("n", [job], [], taken_at=100), 100, 24))
    page = overview_page(
        choose(Selection(), "", False, [WatchedJob(job, [], 12, {}, 100, True)], [], []), 100
    )
    for text in (status, capsys.readouterr().out, words_of(page).lower()):
        assert word in text and said in text


def test_a_job_is_starting_until_it_moves_data_and_is_not_frozen_before_its_first_step():
    sim = Sim(3).together("barrier")
    assert cards(sim.advance(8).host)[0].view.condition is Condition.STARTING
    assert cards(sim.together("broadcast").advance(8).host)[0].view.condition is Condition.PAUSED
    assert cards(steps(sim, 10).host)[0].view.condition is Condition.RUNNING


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("seconds", [6, 6.2, 6.4, 6.6, 6.8])
def test_a_job_is_not_frozen_as_its_hang_ends(hosts, seconds):
    sim = steps(Fleet(4, hosts).advance(0.5) if hosts > 1 else Sim(4), 30)
    waiting = sim.start([1, 2, 3])
    assert sim.advance(seconds).verdict == ("absent", [0], [])
    for operation in [*waiting, *sim.start([0])]:
        operation.end()
    seen = set()
    for _ in range(30):
        sim.train(0.1)
        seen |= {cards(host)[0].view.condition for host in {sim.host_of(rank) for rank in range(4)}}
    assert Condition.RUNNING in seen and Condition.FROZEN not in seen


def test_a_pause_is_on_every_hosts_card_and_darkens_no_rank():
    calls = {"path": ["train.py:10 in step"]}
    fleet = steps(Fleet(4, 2).advance(0.5), 30, **calls)
    waiting = fleet.start([1, 2, 3], **calls)
    fleet[0].be_at("train.py:31 in evaluate", "train.py:88 in step", works=True)
    for (card,) in map(cards, fleet.advance(8).hosts):
        assert card.view.condition is Condition.PAUSED and card.map.states["waiting"].startswith("ranks 1-3")
        assert card.view.pause.startswith(
            "ranks 1-3 wait for evaluate (train.py:88) on rank 0, which has comp"
        )
    for operation in [*waiting, *fleet.start([0], **calls)]:
        operation.end(ring.WAITED)
    for (card,) in map(cards, steps(fleet, 40, **calls).hosts):
        assert card.view.condition is Condition.RUNNING and card.map.costliest == []
