"""The systemd unit, the Dockerfile and the Compose file, as far as they can be run without their managers."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import yaml

from operators.tools import ROOT, output_of, run, serving
from support.sidecar import describe
from support.waiting import until

DEPLOY = ROOT / "deploy"
UNIT = (DEPLOY / "systemd" / "rankwatch.service").read_text()
# Python may lie where other users cannot read it, so it imports before it changes its user.
ASK_AS_NOBODY = """
import os
import grpc._channel  # gRPC imports it late, when this user may be unable to read the checkout
from rankwatch.client import Client
os.setgroups([]), os.setgid(65534), os.setuid(65534)
print(Client().sidecar().pid)
"""


def test_systemd_accepts_the_unit_and_rates_it_as_hardened(folder):
    unit = folder / "rankwatch.service"
    unit.write_text(UNIT.replace("/opt/rankwatch/bin", str(Path(sys.executable).parent)))
    done = run("systemd-analyze", "verify", unit)
    assert (done.returncode, done.stderr) == (0, "")
    output_of("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)
    output_of("systemd-sysusers", f"--root={folder}", "--dry-run", DEPLOY / "systemd" / "rankwatch.sysusers")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_any_user_can_connect_under_the_units_modes(folder, unstarted_sidecar):
    modes = {name: int(value, 8) for name, value in re.findall(r"^(\w*Mode|UMask)=(\d+)$", UNIT, re.M)}
    folder.chmod(modes["RuntimeDirectoryMode"])
    sidecar = unstarted_sidecar.start(umask=modes["UMask"])
    assert int(subprocess.check_output([sys.executable, "-c", ASK_AS_NOBODY])) == sidecar.process.pid


@pytest.mark.parametrize(
    ("file", "limit"),
    [
        ("helm/rankwatch/values.yaml", r"limits: .*memory: (\d+)Gi"),
        ("kubernetes/job-with-sidecar.yaml", r"limits: .*memory: (\d+)Gi"),
        ("systemd/rankwatch.service", r"\nMemoryMax=(\d+)G\n"),
        ("compose/compose.yaml", r"mem_limit: (\d+)g\n"),
    ],
)
def test_the_memory_limit_is_a_quarter_above_what_the_largest_lead_was_measured_to_take(file, limit):
    figures = (ROOT / "docs" / "performance.md").read_text()
    (measured_gib,) = re.findall(
        r"^\| Memory with a connection for each host \|.*\| ([\d.]+) GiB \|$", figures, re.M
    )
    (limit_gib,) = re.findall(limit, (DEPLOY / file).read_text())
    assert int(limit_gib) >= 1.25 * float(measured_gib)


def test_the_compose_sidecar_shares_the_hosts_pid_namespace():
    services = yaml.safe_load((DEPLOY / "compose" / "compose.yaml").read_text())["services"]
    assert [name for name, service in services.items() if service.get("pid") == "host"] == ["sidecar"]


def test_the_compose_files_prometheus_configuration_is_valid(folder):
    shutil.copy(DEPLOY / "compose" / "prometheus.yaml", folder)
    shutil.copy(ROOT / "dashboards" / "prometheus" / "rules.yaml", folder)
    assert "rules found" in output_of("promtool", "check", "config", folder / "prometheus.yaml")


@pytest.mark.slow
def test_compose_accepts_its_file_and_finds_what_it_mounts():
    config = output_of("docker-compose", "-f", DEPLOY / "compose" / "compose.yaml", "config", "--format=json")
    mounts = [volume for service in json.loads(config)["services"].values() for volume in service["volumes"]]
    sources = {Path(mount["source"]) for mount in mounts if mount["type"] == "bind"} - {
        Path("/run/rankwatch")
    }
    assert len(sources) == 5 and all(source.exists() for source in sources)


@pytest.mark.slow
def test_what_the_dockerfile_copies_makes_a_sidecar_without_torch(folder, start):
    dockerfile, source = (DEPLOY / "Dockerfile").read_text(), folder / "source"
    source.mkdir()
    for name in " ".join(re.findall(r"^COPY ([^-].*) \S+$", dockerfile, re.M)).split():
        assert f"!{name}" in (ROOT / ".dockerignore").read_text().split()
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    venv.create(folder / "env", symlinks=True)
    python = folder / "env" / "bin" / "python"
    output_of(sys.executable, "-m", "pip", "--python", python, "install", source)
    shutil.rmtree(source)
    assert "No module named 'torch'" in run(python, "-c", "import torch").stderr
    name, *arguments = (
        w for line in re.findall(r"^(?:ENTRYPOINT|CMD) (.*)", dockerfile, re.M) for w in json.loads(line)
    )
    with serving(python.with_name(name), *arguments, log=folder / "log", cwd="/"):
        until(lambda: describe(folder / "sidecar.sock"), (folder / "log").read_text)
        start("faults.broadcasts")
        until(lambda: "≠ broadcast" in run(python.with_name(name), "explain", "--html").stdout, "the page")
