import pytest

from rankwatch.client.relay.cgroup import Cgroup
from rankwatch.common.frames import are_own, short_file
from rankwatch.common.text import parse_duration, printable
from rankwatch.present.text import ranges


def test_ranks_are_shown_as_ranges():
    assert ranges([7, 0, 1, 2, 3, 4, 6]) == "0-4,6-7"
    assert ranges(range(0, 1000, 2), 3) == "0,2,4 and 497 more"


@pytest.mark.parametrize(
    ("text", "seconds"), [("500ms", 0.5), ("10s", 10), ("5m", 300), ("1h", 3600), ("2.5", 2.5)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-1s", "nan", "1w", "9" * 400])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


def test_text_from_a_job_cannot_steer_a_terminal_or_forge_a_log_line():
    assert printable("a\x1b[2J\nb\u202e\udcff", 99) == "a?[2J b??"
    assert printable("x" * 50, 5) == "xxxx…"


INSTALLED = "/env/lib/python3.12/site-packages"


@pytest.mark.parametrize(
    "library",
    [
        f"{INSTALLED}/torch/nn/parallel/distributed.py",
        f"{INSTALLED}/lightning/pytorch/strategies/ddp.py",
        f"{INSTALLED}/never_heard_of/comm/torch.py",
        "/usr/lib/python3/dist-packages/single_file.py",
        "/usr/lib/python3.9/threading.py",
        "/tmp/torchinductor_me/ab/cabc.py",
    ],
)
def test_call_sites_skip_whatever_is_installed(library):
    assert are_own([library, "/home/me/torch/train.py"]) == [False, True]


def test_a_program_that_is_itself_installed_is_the_users():
    stack = [f"{INSTALLED}/{file}" for file in ("torch/x.py", "deepspeed/x.py", "torchtitan/train.py")]
    assert are_own([*stack, "/env/bin/train"]) == [False, False, True, False]
    assert are_own([stack[0], "/usr/lib/python3.12/threading.py"]) == [False, False]


def test_files_of_one_name_are_told_apart():
    files = [
        "/job/utils.py",
        "/job/data/utils.py",
        f"{INSTALLED}/accelerate/utils.py",
        "/far/away/lib/utils.py",
    ]
    assert [short_file(file, ["", "/", "/job"]) for file in files] == [
        "utils.py",
        "data/utils.py",
        "accelerate/utils.py",
        "lib/utils.py",
    ]


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/pod/container\n", "pod/memory.events"),
        ("3:cpu:/x\n2:memory:/job\n", "memory/job/memory.oom_control"),
    ],
)
def test_out_of_memory_kills_are_read_from_either_version_of_cgroups(tmp_path, membership, file):
    (tmp_path / "cgroup").write_text(membership)
    assert Cgroup(tmp_path / "cgroup", tmp_path).oom_kills() == 0
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("oom 5\noom_kill 2\n")
    assert Cgroup(tmp_path / "cgroup", tmp_path).oom_kills() == 2


@pytest.mark.parametrize(
    ("membership", "mount", "names", "unlimited"),
    [
        ("0::/pod/container", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "2:memory:/pod/container",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**63 - 4096,
        ),
    ],
)
def test_memory_is_that_of_the_tightest_limit_less_its_cache(tmp_path, membership, mount, names, unlimited):
    (tmp_path / "cgroup").write_text(membership)
    for level, limit, used in (("pod/container", unlimited, 500), ("pod", 1_000, 900), ("", 9_000, 5_000)):
        folder = tmp_path / mount / level
        folder.mkdir(parents=True, exist_ok=True)
        (folder / names[0]).write_text(f"{limit}\n")
        (folder / names[1]).write_text(f"{used}\n")
        (folder / "memory.stat").write_text(f"anon 1\n{names[2]} 100\n")
        assert Cgroup(tmp_path / "cgroup", tmp_path).memory() == (
            (800, 1_000) if limit != unlimited else (0, 0)
        )
