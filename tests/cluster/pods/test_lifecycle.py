"""Pods are restarted, killed and deleted under the manifests' own hooks and probes."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.manifests import of_kind, render
from cluster.pods.kubernetes import check_handoff, check_loaded, eventually, prefill

STAGES = ("example/prefill", "example/decode")
PRODUCERS, DECODE = "kvferry/stage=prefill", "kvferry/stage=decode"


@pytest.mark.parametrize("components", [[], ["one-container"]], ids=["sidecar", "one-container"])
def test_a_rolling_restart_fails_no_handoff_whose_ticket_was_issued(namespace, components):
    objects = render(*STAGES, components=components)
    of_kind(objects, "Deployment")["prefill-engine"]["spec"]["replicas"] = 2
    namespace.apply(objects)
    service, decode = namespace.services()["prefill-engine"], namespace.pod(DECODE)
    old = {pod.name for pod in namespace.pods(PRODUCERS)}
    done, served, numbers = threading.Event(), set(), itertools.count()

    def hand_off(queue_seconds):
        while not done.is_set():
            prompt = f"prompt {next(numbers)}"
            prefilled = prefill(service, prompt, prefill_seconds=0.1)
            # The request waits in decode's queue, so that a pod has leases when it is told to stop.
            time.sleep(queue_seconds)
            check_loaded(decode, prompt, prefilled)
            served.add(prefilled["pod"])

    def until_served_by(pods):
        eventually(
            lambda: pods <= served or any(one.done() for one in clients), "every pod to serve"
        )

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(hand_off, seconds) for seconds in (0, 0.2, 1, 4, 4, 4)]
        try:
            until_served_by(old)
            namespace.kubectl("rollout", "restart", "deployment/prefill-engine")
            namespace.rolled_out("deployment/prefill-engine")
            eventually(lambda: len(namespace.pods(PRODUCERS)) == 2, "the old pods to go")
            new = {pod.name for pod in namespace.pods(PRODUCERS)}
            until_served_by(new)
        finally:
            done.set()
    for client in clients:
        client.result()
    assert len(served) == 4 and served == old | new
    print(f"{next(numbers)} handoffs")


def test_a_deleted_pod_stays_for_a_long_prefill_and_then_for_its_lease(namespace):
    namespace.apply(render(*STAGES))
    producer, decode = namespace.pod(PRODUCERS), namespace.pod(DECODE)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(prefill, producer.address, "slow", prefill_seconds=10)
        eventually(lambda: producer.status()["ranks"][0]["requests"], "the request")
        namespace.kubectl("delete", "pod", producer.name, "--wait=false")
        prefilled = running.result()
    eventually(lambda: not producer.status()["ready"], "the drain")
    check_loaded(decode, "slow", prefilled)
    namespace.kubectl("wait", "--for=delete", f"pod/{producer.name}", "--timeout=100s")


def test_killing_a_sidecars_container_restarts_no_engine(namespace):
    namespace.apply(render(*STAGES))
    labels = (PRODUCERS, DECODE)
    before = [namespace.pod(label) for label in labels]
    check_handoff(*before)
    for pod in before:
        pod.run("sh", "-c", f"kill -KILL {pod.sidecar_pid()}", container="engine")

    def is_back(label):
        pod = namespace.pod(label)
        sidecar = pod.containers["kvferry"]
        return sidecar["restartCount"] == 1 and sidecar["ready"] and pod.status()["ranks"]

    eventually(lambda: all(map(is_back, labels)), "both engines to attach again")
    after = [namespace.pod(label) for label in labels]
    check_handoff(*after)
    for old, new in zip(before, after, strict=True):
        assert new.containers["engine"]["restartCount"] == 0
        assert new.containers["engine"]["containerID"] == old.containers["engine"]["containerID"]


def test_an_idle_pod_goes_without_waiting_anything_out(namespace):
    # A pod that waited for either of these, or for its grace period, would take ten minutes.
    settings = {"KVFERRY_DRAIN_TIMEOUT": "10m", "KVFERRY_LEASE_TTL": "10m"}
    namespace.apply(render("sidecar", settings=settings))
    pod = namespace.pod("app=engine")
    # Its owner goes first, so that no successor starts meanwhile.
    namespace.kubectl("delete", "deployments,replicasets", "--all", "--cascade=orphan")
    start = time.monotonic()
    namespace.kubectl("delete", "pod", pod.name, "--grace-period=600", "--timeout=30s")
    print(f"an idle pod was gone after {time.monotonic() - start:.1f} s")
    assert not [one for one in namespace.get("events") if one["reason"] == "FailedPreStopHook"]
