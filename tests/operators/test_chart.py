"""The Helm chart and the example jobs."""

import contextlib
import json
import os
import secrets

import pytest
import yaml

from operators.boards import BOARDS, load
from operators.tools import ROOT, RULES, output_of, run, serving
from support.ports import reserve_port
from support.waiting import until

CHART, EXAMPLES = ROOT / "deploy" / "helm" / "rankwatch", ROOT / "deploy" / "kubernetes"
EVERYTHING = (
    "--set=podMonitor.enabled=true,prometheusRule.enabled=true,dashboards.enabled=true,hostPort=19400"
)


def rendered(*flags):
    return list(filter(None, yaml.safe_load_all(output_of("helm", "template", "rankwatch", CHART, *flags))))


@pytest.mark.parametrize("flags", [[], [EVERYTHING]])
def test_helm_lint_passes(flags):
    output_of("helm", "lint", "--strict", CHART, *flags)


@pytest.mark.parametrize("value", ["stallAfter=soon", "podMonitor.enable=true", "socketFolder=run"])
def test_a_wrong_value_is_refused_by_name(value):
    done = run("helm", "template", CHART, f"--set={value}")
    assert done.returncode and value.partition("=")[0].split(".")[-1] in done.stderr


def test_the_webhook_comes_from_a_secret():
    (daemons,) = (each for each in rendered("--set=webhookSecret=slack") if each["kind"] == "DaemonSet")
    variable = {"name": "RANKWATCH_WEBHOOK", "valueFrom": {"secretKeyRef": {"name": "slack", "key": "url"}}}
    assert variable in daemons["spec"]["template"]["spec"]["containers"][0]["env"]
    assert "RANKWATCH_WEBHOOK" not in str(rendered())


def test_the_chart_carries_the_rules_and_dashboards_unchanged():
    objects = rendered(EVERYTHING, "--set=daemonSet.enabled=false")
    assert sorted(each["kind"] for each in objects) == [*["ConfigMap"] * 3, "PodMonitor", "PrometheusRule"]
    assert [each["spec"] for each in objects if each["kind"] == "PrometheusRule"] == [
        yaml.safe_load(RULES.read_text())
    ]
    carried = {name: json.loads(text) for each in objects for name, text in each.get("data", {}).items()}
    assert carried == {f"rankwatch-{name}.json": load(name) for name in BOARDS}


def test_the_sidecar_sees_the_hosts_processes_only_when_asked_to():
    pods = [
        rendered("--set=tokenSecret=own", *flags)[0]["spec"]["template"]["spec"]
        for flags in ([], ["--set=hostPID=true"])
    ]
    assert [pod["hostPID"] for pod in pods] == [False, True]


def test_the_example_job_mounts_the_daemon_sets_socket():
    (daemon_set,) = rendered("--set=tokenSecret=own")
    _, job = yaml.safe_load_all((EXAMPLES / "job.yaml").read_text())

    def socket_folder(owner):
        pod = owner["spec"]["template"]["spec"]
        (mount,) = (
            each for each in pod["containers"][0]["volumeMounts"] if each["mountPath"] == "/run/rankwatch"
        )
        return next(volume["hostPath"] for volume in pod["volumes"] if volume["name"] == mount["name"])

    assert socket_folder(daemon_set) == socket_folder(job)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_the_init_container_opens_the_folders_without_any_capability(folder):
    (daemon_set,) = rendered("--set=tokenSecret=own")
    *shell, script = daemon_set["spec"]["template"]["spec"]["initContainers"][0]["command"]
    folder.chmod(0o755)
    for name in ("run", "var/lib"):
        (folder / name / "rankwatch").mkdir(0o755, parents=True)

    def succeeds(user, group, *command):
        flags = (
            f"--reuid={user}",
            f"--regid={group}",
            "--clear-groups",
            "--bounding-set=-all",
            "--inh-caps=-all",
        )
        return run("setpriv", *flags, *command, cwd=folder).returncode == 0

    sidecar_writes = 19400, 19400, "touch", "run/rankwatch/a", "var/lib/rankwatch/a"
    assert not succeeds(*sidecar_writes)
    assert succeeds(0, 19400, *shell, script.replace(" /", " "))
    assert succeeds(*sidecar_writes) and succeeds(1000, 1000, "ls", "run/rankwatch/a")
    assert not succeeds(1000, 1000, "touch", "run/rankwatch/b") and not succeeds(
        1000, 1000, "ls", "var/lib/rankwatch"
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment in which kubectl and helm reach a kube-apiserver of the test's own."""
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    etcd, peers = f"http://127.0.0.1:{reserve_port()}", f"http://127.0.0.1:{reserve_port()}"
    port = reserve_port()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    output_of("openssl", "genrsa", "-out", folder / "key", 2048)
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(yaml.dump(config))
    env, log = os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}, folder / "log"
    etcd_flags = f"--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peers}"
    server_flags = (
        f"--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}"
        " --cert-dir=. --token-auth-file=tokens --service-account-key-file=key"
        " --service-account-signing-key-file=key --service-account-issuer=https://test"
        " --service-cluster-ip-range=10.0.0.0/24 --endpoint-reconciler-type=none"
    )
    with contextlib.ExitStack() as stack:
        for name, flags in (("etcd", etcd_flags), ("kube-apiserver", server_flags)):
            stack.enter_context(serving(name, *flags.split(), log=log, cwd=folder))
        until(
            lambda: not run("kubectl", "get", "--raw=/readyz", env=env).returncode,
            lambda: log.read_text()[-3000:],
        )
        yield env


def dry_run(cluster, manifest, *flags):
    command = "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-", *flags
    return run("kubectl", *command, input=manifest, env=cluster)


def declare(cluster, kind):
    """The Prometheus Operator is not here, so the server checks only the metadata of its kinds."""
    plural, anything = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": anything}}
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
    }
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{spec['group']}"},
        "spec": spec | {"versions": [version]},
    }
    output_of("kubectl", "create", "--filename=-", input=json.dumps(definition), env=cluster)
    until(lambda: not run("kubectl", "get", plural, env=cluster).returncode, kind)


@pytest.mark.slow
def test_a_real_api_server_accepts_the_chart(cluster):
    declare(cluster, "PodMonitor")
    declare(cluster, "PrometheusRule")
    manifest = yaml.dump_all(rendered(EVERYTHING))
    done = dry_run(cluster, manifest)
    assert (done.returncode, done.stdout.count("created (server dry run)")) == (0, 7), done.stderr
    assert "unknown field" in dry_run(cluster, manifest.replace("readinessProbe", "readyProbe")).stderr
    install = "upgrade", "--install", "rankwatch", CHART, "--namespace=rankwatch", "--create-namespace"
    read_token = "get", "secret/rankwatch", "--namespace=rankwatch", "--output=jsonpath={.data.token}"
    tokens = []
    for _ in ("install", "upgrade"):
        assert "rankwatch top" in output_of("helm", *install, EVERYTHING, env=cluster)
        tokens.append(output_of("kubectl", *read_token, env=cluster))
    assert tokens[0] and tokens[0] == tokens[1]


@pytest.mark.slow
def test_only_the_job_with_its_own_sidecar_fits_a_restricted_namespace(cluster):
    output_of("kubectl", "create", "namespace", "strict", env=cluster)
    output_of(
        "kubectl", "label", "namespace/strict", "pod-security.kubernetes.io/warn=restricted", env=cluster
    )
    shared, own = ((EXAMPLES / name).read_text() for name in ("job.yaml", "job-with-sidecar.yaml"))
    for done in dry_run(cluster, shared), dry_run(cluster, own, "--namespace=strict"):
        assert done.returncode == 0, done.stderr
    assert "hostPath" in dry_run(cluster, shared, "--namespace=strict").stderr
