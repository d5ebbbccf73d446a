"""The Helm chart and the example jobs."""

import contextlib
import http.client
import json
import os
import secrets
import socket
import ssl
import stat

import pytest
import yaml

from operators.boards import BOARDS, load
from operators.tools import ROOT, RULES, output_of, run, serving
from rankwatch.cli.commands.main import daemon
from support.ports import reserve_port
from support.waiting import until

CHART, EXAMPLES = ROOT / "deploy" / "helm" / "rankwatch", ROOT / "deploy" / "kubernetes"
EVERYTHING = (
    "--set=podMonitor.enabled=true,prometheusRule.enabled=true,dashboards.enabled=true,hostPort=19400"
)
TLS = "--set=tls.secret=certificate,tls.peers=mutual,tls.http=true"
NODES = {"ipBlock": {"cidr": "10.0.0.0/16"}}
MONITORING = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
IDLE_AFTER = {"name": "RANKWATCH_IDLE_AFTER", "value": "5m"}


def set_json(name, value):
    return f"--set-json={name}={json.dumps(value)}"


def policy(**sources):
    return set_json("networkPolicy", {"enabled": True, **sources})


LOCKED_DOWN = (
    EVERYTHING,
    TLS,
    "--set=lead=lead.example:19401,webhookSecret=slack",
    set_json("extraEnv", [IDLE_AFTER]),
    policy(peersFrom=[NODES], httpFrom=[MONITORING]),
)


def rendered(*flags):
    return list(filter(None, yaml.safe_load_all(output_of("helm", "template", "rankwatch", CHART, *flags))))


def spec_of(kind, *flags):
    (only,) = (each for each in rendered(*flags) if each["kind"] == kind)
    return only["spec"]


def sidecar_pod(*flags):
    return spec_of("DaemonSet", *flags)["template"]["spec"]


def variables_of(pod):
    return {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}


@pytest.mark.parametrize("flags", [[], [EVERYTHING], LOCKED_DOWN])
def test_helm_lint_passes(flags):
    output_of("helm", "lint", "--strict", CHART, *flags)


@pytest.mark.parametrize(
    "value",
    [
        "stallAfter=soon",
        "podMonitor.enable=true",
        "socketFolder=run",
        "tls.peers=true",
        "tls.key=a",
        "extraEnv={a}",
        "networkPolicy.peersFrom={10.0.0.0/16}",
    ],
)
def test_a_wrong_value_is_refused_by_name(value):
    done = run("helm", "template", CHART, f"--set={value}")
    assert done.returncode and value.partition("=")[0].split(".")[-1] in done.stderr


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--set=lead=lead:19401"], "set tls.peers=mutual and tls.secret"),
        (["--set=lead=lead:19401,tls.peers=on,tls.secret=a"], "set tls.peers=mutual"),
        (["--set=tls.peers=mutual"], "set tls.secret"),
        (["--set=tls.http=true"], "set tls.secret"),
        (["--set=tls.secret=a"], "set tls.peers=mutual, tls.http=true or both"),
        ([set_json("extraEnv", [{"name": "RANKWATCH_LEAD", "value": "lead:19401"}])], "set lead"),
        ([policy()], "set networkPolicy.peersFrom"),
        ([policy(peersFrom=[NODES]), "--set=podMonitor.enabled=true"], "set networkPolicy.httpFrom"),
        ([policy(peersFrom=[NODES]), "--set=hostPort=19400"], "set networkPolicy.httpFrom"),
    ],
)
def test_values_that_cannot_work_together_are_refused_with_what_to_set(flags, advice):
    done = run("helm", "template", CHART, *flags)
    assert done.returncode and advice in done.stderr, done.stderr


def test_the_default_install_needs_no_certificate_and_has_no_policy():
    objects = rendered()
    assert sorted(each["kind"] for each in objects) == ["DaemonSet", "Secret"]
    assert "tls" not in str([each.get("spec") for each in objects]).lower()


def test_every_variable_is_an_option_of_the_daemon():
    variables = variables_of(sidecar_pod(*LOCKED_DOWN))
    assert variables.keys() - {option.envvar for option in daemon.params} == {"NODE_IP"}
    assert variables[IDLE_AFTER["name"]] == IDLE_AFTER["value"]


def test_the_key_is_for_the_sidecars_group_alone():
    pod = sidecar_pod(TLS)
    (volume,) = (each for each in pod["volumes"] if each.get("secret", {}).get("secretName") == "certificate")
    assert pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"] == 19400
    assert stat.filemode(volume["secret"]["defaultMode"])[1:] == "r--r-----"
    assert volume["name"] not in [mount["name"] for mount in pod["initContainers"][0]["volumeMounts"]]


def test_a_sidecar_with_the_charts_tls_answers_its_probes_and_its_monitor(folder, unstarted_sidecar):
    flags = TLS, "--set=podMonitor.enabled=true"
    pod, endpoints = sidecar_pod(*flags), spec_of("PodMonitor", *flags)["podMetricsEndpoints"]
    (container,), variables = pod["containers"], variables_of(pod)
    (mount,) = (each["mountPath"] for each in container["volumeMounts"] if each["name"] == "tls")
    (port,) = (each["name"] for each in container["ports"] if each["containerPort"] == 19400)
    (endpoint,) = (each for each in endpoints if each["port"] == port)
    name, authority = endpoint["tlsConfig"]["serverName"], endpoint["tlsConfig"]["ca"]["secret"]
    assert (variables["RANKWATCH_PEER_TLS_NAME"], authority["name"]) == (name, "certificate")

    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:{name}"
    output_of("openssl", *request.split(), "-out", "tls.crt", "-keyout", "tls.key", cwd=folder)
    (folder / "ca.crt").symlink_to("tls.crt")
    tls = {key: value.replace(mount, str(folder)) for key, value in variables.items() if "TLS" in key}
    sidecar = unstarted_sidecar.start(env=os.environ | tls)

    def status_of(path):
        host, _, number = sidecar.http.rpartition(":")
        context = ssl.create_default_context(cafile=folder / authority["key"])
        with contextlib.closing(http.client.HTTPConnection(host)) as connection:
            plain = socket.create_connection((host, int(number)), timeout=30)
            connection.sock = context.wrap_socket(plain, server_hostname=name)
            connection.request("GET", path)
            return connection.getresponse().status

    for probe in container["readinessProbe"]["httpGet"], container["livenessProbe"]["httpGet"]:
        assert (probe["scheme"], probe["port"], status_of(probe["path"])) == ("HTTPS", port, 200)
    assert (endpoint["scheme"], status_of("/metrics")) == ("https", 200)


def test_with_https_the_links_follow_and_a_jobs_own_sidecar_is_still_scraped():
    objects = rendered(EVERYTHING, TLS)
    for each in objects:
        if each["kind"] in ("ConfigMap", "PrometheusRule"):
            assert "https://" in str(each) and "http://" not in str(each)
    job = yaml.safe_load((EXAMPLES / "job-with-sidecar.yaml").read_text())
    (port,) = job["spec"]["template"]["spec"]["initContainers"][0]["ports"]
    endpoints = spec_of("PodMonitor", EVERYTHING, TLS)["podMetricsEndpoints"]
    assert [each.get("scheme", "http") for each in endpoints if each["port"] == port["name"]] == ["http"]


def test_the_policy_opens_each_of_the_containers_ports_only_to_those_named():
    def sources(*flags):
        rules = spec_of("NetworkPolicy", *flags)["ingress"] or []
        return {port["port"]: rule["from"] for rule in rules for port in rule["ports"]}

    sidecars = spec_of("DaemonSet")["selector"]
    assert spec_of("NetworkPolicy", *LOCKED_DOWN)["podSelector"] == sidecars
    peers = {19401: [{"podSelector": sidecars}, NODES]}
    assert sources(*LOCKED_DOWN, "--set=peerPort=2000,hostPort=3000") == peers | {19400: [MONITORING]}
    assert sources(policy(peersFrom=[NODES])) == peers
    assert sources(policy(), "--set=peerPort=0") == {}


def test_the_chart_and_the_example_name_one_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    image = sidecar_pod()["containers"][0]["image"]
    assert image == f"rankwatch:{chart['version']}"
    assert f"/{image}\n" in (EXAMPLES / "job-with-sidecar.yaml").read_text()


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
    done = dry_run(cluster, yaml.dump_all(rendered(*LOCKED_DOWN)))
    assert (done.returncode, done.stdout.count("created (server dry run)")) == (0, 8), done.stderr
    done = dry_run(cluster, yaml.dump_all(rendered(policy(), "--set=peerPort=0")))
    assert done.returncode == 0, done.stderr
    install = "upgrade", "--install", "rankwatch", CHART, "--namespace=rankwatch", "--create-namespace"
    read_token = "get", "secret/rankwatch", "--namespace=rankwatch", "--output=jsonpath={.data.token}"
    tokens = []
    for flags in [EVERYTHING], LOCKED_DOWN:
        assert "rankwatch top" in output_of("helm", *install, *flags, env=cluster)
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
