"""A one-node Kubernetes that is cut off from the machine, and what the tests do in it."""

import contextlib
import ctypes
import functools
import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import yaml

from harness import ROOT, wait_for

TOOLS = ROOT / ".venv-tools/bin"
PATIENCE = 300

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(condition, what):
    """Like `wait_for`, for a condition that costs a process to check."""
    return wait_for(lambda: condition() or time.sleep(0.5), what, PATIENCE)


def enter(network):
    if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")


@contextlib.contextmanager
def running_node(folder, archives):
    """Starts the cluster, and keeps this thread in its network, from which nothing leads out."""
    unshare = ["unshare", "--net", "--pid", "--uts", "--ipc", "--kill-child", "--mount-proc"]
    command = [*unshare, Path(__file__).with_name("start-node"), folder, *archives]
    env = {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as node:
        assert node.stdout.readline() == b"ready\n", f"no cluster started; its logs are in {folder}"
        with open("/proc/self/ns/net") as outside, open(f"/proc/{node.pid}/ns/net") as inside:
            enter(inside)
            try:
                yield
            finally:
                enter(outside)


def complete(address, prompt, params, **fields):
    """One request to an engine, or to a router or a Service in front of some."""
    body = json.dumps({"prompt": prompt, "kv_transfer_params": params, **fields}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{address}:8000/v1/completions", body, headers)
    with _direct.open(request, timeout=PATIENCE) as reply:
        return json.load(reply)


def get(address, port, path):
    with _direct.open(f"http://{address}:{port}{path}", timeout=PATIENCE) as reply:
        return reply.read().decode()


def is_serving(address):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((address, 8000)) == 0


class Namespace:
    def __init__(self, node_folder, name):
        self.node_folder, self.name = node_folder, name
        self.kubectl("create", "namespace", name)
        eventually(lambda: self.get("serviceaccounts"), "the namespace's account")

    def command(self, *arguments):
        flags = [f"--kubeconfig={self.node_folder}/kubeconfig", f"--namespace={self.name}"]
        return [TOOLS / "kubectl", *flags, f"--cache-dir={self.node_folder}/cache", *arguments]

    def attempt(self, *arguments, objects=()):
        text = yaml.safe_dump_all(objects)
        command = self.command(*arguments)
        return subprocess.run(command, input=text, capture_output=True, text=True, env={})

    def kubectl(self, *arguments, objects=()):
        run = self.attempt(*arguments, objects=objects)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    def get(self, kind, *flags):
        return json.loads(self.kubectl("get", kind, "--output=json", *flags))["items"]

    def apply(self, objects):
        """Returns once every workload is ready, and every Service has its name and answers."""
        self.kubectl("apply", "--validate=strict", "--filename=-", objects=objects)
        names = "".join(
            f"{address} {name}.{self.name}.svc.cluster.local\n"
            for name, address in self.services().items()
        )
        (self.node_folder / "hosts" / self.name).write_text(names)
        for one in objects:
            if one["kind"] in ("DaemonSet", "Deployment"):
                self.rolled_out(f"{one['kind']}/{one['metadata']['name']}")
        # kube-proxy refuses a Service's connections until it has heard that a pod is ready.
        for name, address in self.services().items():
            eventually(functools.partial(is_serving, address), f"the Service {name} to answer")

    def enforce_baseline(self):
        self.kubectl("label", "namespace", self.name, "pod-security.kubernetes.io/enforce=baseline")

    def rolled_out(self, workload):
        def is_done():
            for pod in self.pods(""):
                restarts = [one["restartCount"] for one in pod.containers.values()]
                assert not any(restarts), f"a container of {pod.name} has died"
            return self.attempt("rollout", "status", workload, "--timeout=5s").returncode == 0

        eventually(is_done, f"{workload} to be ready")

    def services(self):
        """Those that have an address of their own."""
        found = {one["metadata"]["name"]: one["spec"]["clusterIP"] for one in self.get("services")}
        return {name: address for name, address in found.items() if address != "None"}

    def publish(self, service):
        """Gives a headless Service's name the addresses that a cluster's DNS would, as of now."""
        slices = self.get("endpointslices", f"--selector=kubernetes.io/service-name={service}")
        endpoints = [one for each in slices for one in each["endpoints"] or ()]
        addresses = [one["addresses"][0] for one in endpoints if one["conditions"]["ready"]]
        names = "".join(f"{one} {service}.{self.name}.svc.cluster.local\n" for one in addresses)
        (self.node_folder / "hosts" / f"{self.name}.{service}").write_text(names)

    def pods(self, label):
        return [Pod(self, one) for one in self.get("pods", f"--selector={label}")]

    def pod(self, label):
        """The only pod with this label that is not being deleted."""
        (pod,) = (pod for pod in self.pods(label) if not pod.is_leaving)
        return pod

    def describe(self):
        """What pytest shows under a failure."""
        print(self.attempt("get", "pods,events").stdout)
        for pod in self.pods(""):
            print(
                self.attempt("logs", pod.name, "--all-containers", "--tail=30", "--prefix").stdout
            )

    def clear(self):
        self.kubectl("delete", "daemonsets,deployments,services", "--all", "--wait=false")
        eventually(lambda: not self.get("pods"), "the pods to go")


class Pod:
    """A pod, as it was when it was listed."""

    def __init__(self, namespace, listed):
        self.namespace, self.name = namespace, listed["metadata"]["name"]
        self.is_leaving = "deletionTimestamp" in listed["metadata"]
        status = listed["status"]
        self.address, self.node_address = status.get("podIP"), status.get("hostIP")
        containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        self.containers = {one["name"]: one for one in containers}

    def run(self, *command, container="kvferry"):
        return self.namespace.kubectl("exec", self.name, "--container", container, "--", *command)

    def doctor(self, *flags, container="kvferry"):
        findings = json.loads(self.run("kvferry", "doctor", "--json", *flags, container=container))
        return {finding["check"]: finding for finding in findings}

    def status(self, container="kvferry"):
        # It exits 1 for a sidecar that is draining, and prints all the same.
        command = ["kvferry", "status", "--json"]
        run = self.namespace.attempt("exec", self.name, f"--container={container}", "--", *command)
        assert run.stdout, run.stderr
        return json.loads(run.stdout)

    def sidecar_pid(self):
        """As the engine's container sees it. The sidecar is whoever listens on the socket."""
        script = (
            "import socket, struct; s = socket.socket(socket.AF_UNIX);"
            "s.connect('/run/kvferry/kvferry.sock');"
            "print(struct.unpack('i', s.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0])"
        )
        return int(self.run("python3", "-c", script, container="engine"))


def prefill(address, prompt, **fields):
    return complete(address, prompt, {"do_remote_decode": True}, **fields)


def check_loaded(decode, prompt, prefilled):
    """Returns the transport that carried the pages."""
    outcome = complete(decode.address, prompt, prefilled["kv_transfer_params"])
    assert (outcome["status"], outcome["exact"]) == ("loaded", True), outcome
    return outcome["transport"]


def check_handoff(producer, decode):
    prompt = f"from {producer.name} to {decode.name} at {time.time()}"
    return check_loaded(decode, prompt, prefill(producer.address, prompt))
