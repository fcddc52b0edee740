"""The manifests are valid, and the binary runs as they describe. It needs root, for namespaces."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from harness import BINARY, ROOT, Handoff, Sidecar, wait_for

KUBERNETES = "1.34"


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def render(folder):
    return list(yaml.safe_load_all(run("kustomize", "build", ROOT / "deploy" / folder)))


def of_kind(objects, kind):
    return {one["metadata"]["name"]: one for one in objects if one["kind"] == kind}


def selects(selector, workload):
    return selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize("folder", ["sidecar", "daemonset", "example"])
def test_manifests_pass_strict_schema_validation(folder):
    objects = render(folder)
    for one in objects:
        kubernetes_validate.validate(one, KUBERNETES, strict=True)
    workload = next(one for one in objects if "template" in one.get("spec", {}))
    workload["spec"]["template"]["spec"]["hostPid"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(workload, KUBERNETES, strict=True)


def test_the_examples_services_roles_and_policies_fit_together():
    objects = render("example")
    workloads = of_kind(objects, "Deployment")
    for name, service in of_kind(objects, "Service").items():
        assert [n for n, w in workloads.items() if selects(service["spec"]["selector"], w)] == [
            name
        ]
    for policy in of_kind(objects, "NetworkPolicy").values():
        peers = policy["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"]
        admitted = {name for name, workload in workloads.items() if selects(peers, workload)}
        assert admitted == {"prefill-engine", "decode-engine"}
    for stage, role in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
        engine = workloads[f"{stage}-engine"]["spec"]["template"]["spec"]["containers"][0]
        variables = {one["name"]: one["value"] for one in engine["env"]}
        config = json.loads(expand(engine["args"][1], variables))
        assert config["kv_role"] == role
        socket = config["kv_connector_extra_config"]["socket"]
        assert socket == sidecar_of(objects, f"{stage}-engine", "")[1]["KVFERRY_SOCKET"]


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)


def sidecar_of(objects, workload, address):
    """The container, and its variables as the kubelet would set them."""
    pod = (of_kind(objects, "Deployment") | of_kind(objects, "DaemonSet"))[workload]
    pod = pod["spec"]["template"]["spec"]
    (container,) = (c for c in pod["initContainers"] + pod["containers"] if c["name"] == "kvferry")
    settings = of_kind(objects, "ConfigMap")[container["envFrom"][0]["configMapRef"]["name"]]
    variables = dict(settings["data"])
    for one in container["env"]:
        variables[one["name"]] = expand(one["value"], variables) if "value" in one else address
    return container, variables


class Pod(Sidecar):
    """The sidecar's container: its arguments, variables, user, capability, volume and probes."""

    def __init__(self, folder, namespace, objects, workload, address):
        super().__init__(folder, namespace, start=False)
        self.container, variables = sidecar_of(objects, workload, address)
        self.namespace, self.host = namespace, f"[{address}]" if ":" in address else address
        self.volume = Path(folder, namespace)
        self.volume.mkdir()
        self.volume.chmod(0o777)
        # As in the image.
        run("setcap", "cap_ipc_lock=p", shutil.copy(BINARY, self.volume / "kvferry"))
        self.socket = str(self.volume / Path(variables["KVFERRY_SOCKET"]).name)
        image = {"PATH": os.environ["PATH"], "KVFERRY_NIXL_LIBRARY": "/run/nixl"}
        self.env = variables | image | {"UCX_NET_DEVICES": "lo"}

    def command(self, *arguments):
        mount, user = (
            self.container["volumeMounts"][0]["mountPath"],
            self.container["securityContext"],
        )
        script = f"""set -e
            mount -t tmpfs none /run; mkdir {mount} /run/nixl
            mount --bind {self.volume} {mount}
            mount --bind {sysconfig.get_path("purelib")} /run/nixl
            ulimit -l 64
            exec setpriv --reuid {user["runAsUser"]} --regid {user["runAsGroup"]} --clear-groups \\
                --bounding-set -all,+ipc_lock {mount}/kvferry "$@" """
        arguments = arguments or self.container["args"]
        return ["ip", "netns", "exec", self.namespace, "sh", "-c", script, "sh", *arguments]

    def probe(self, name, source):
        """Whether the probe passes, asked from another namespace."""
        get = self.container[f"{name}Probe"]["httpGet"]
        (port,) = (p["containerPort"] for p in self.container["ports"] if p["name"] == get["port"])
        ask = (
            "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1], timeout=30);"
            "c.request('GET', sys.argv[2]); print(c.getresponse().status)"
        )
        inside = ["ip", "netns", "exec", source.namespace, sys.executable, "-c", ask]
        return int(run(*inside, f"{self.host}:{port}", get["path"])) == 200


@pytest.fixture
def network():
    """Two namespaces, joined only to each other."""
    names = [f"kvferry-{os.getpid()}-{side}" for side in "ab"]
    try:
        for name in names:
            run("ip", "netns", "add", name)
        run(*f"ip -n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}".split())
        for host, name in enumerate(names, 1):
            for step in (
                f"address add 10.0.0.{host}/24 dev eth0",
                f"address add fd00::{host}/64 dev eth0 nodad",
                "link set eth0 up",
                "link set lo up",
            ):
                run("ip", "-n", name, *step.split())
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize("prefix", ["10.0.0.", "fd00::"])
@pytest.mark.parametrize(
    ("folder", "workloads"),
    [("example", ["prefill-engine", "decode-engine"]), ("daemonset", ["kvferry"] * 2)],
)
def test_two_pods_pass_their_probes_move_a_prompt_and_drain(
    network, cluster, folder, workloads, prefix
):
    objects = render(folder)
    for host, (namespace, workload) in enumerate(zip(network, workloads, strict=True), 1):
        cluster.sidecars.append(
            Pod(cluster.folder, namespace, objects, workload, f"{prefix}{host}")
        )
        cluster.sidecars[-1].start()
    prefill, decode = cluster.sidecars
    for pod, source in ((prefill, decode), (decode, prefill)):
        assert all(pod.probe(name, source) for name in ("startup", "readiness", "liveness"))
        assert pod.status()["nixl"] == "available"
    assert "CapEff:\t0000000000004000" in Path(f"/proc/{prefill.pid}/status").read_text()
    policy = next(iter(of_kind(objects, "NetworkPolicy").values()))
    allowed = [port for rule in policy["spec"]["ingress"] for port in rule["ports"]]
    for line in run("ip", "netns", "exec", prefill.namespace, "ss", "-Hltn").splitlines():
        port = int(line.split()[3].rsplit(":", 1)[1])
        assert any(one["port"] <= port <= one.get("endPort", one["port"]) for one in allowed)
    doctor = decode.command("doctor", "--peer", f"{prefill.host}:7400")
    assert subprocess.run(doctor, env=decode.env).returncode == 0

    ranks = cluster.attach(prefill, "kv_producer"), cluster.attach(decode, "kv_consumer")
    assert ranks[0].address == f"{prefill.host}:7400"
    handoff = Handoff(*ranks, 2000).offered()
    prefill.process.terminate()
    wait_for(lambda: not prefill.probe("readiness", decode))
    assert prefill.probe("liveness", decode)
    assert handoff.load().result(60).status == "loaded"
    handoff.check()
    assert prefill.process.wait(30) == 0
