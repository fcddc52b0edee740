"""The image loads what it needs, and pods of each base and variant move exact pages."""

import re
import shutil

import pytest
import yaml

from cluster.manifests import of_kind, render, templates
from cluster.pods.kubernetes import check_handoff, complete, eventually
from cuda_stand_in import library
from harness import ROOT

STAGES = ("example/prefill", "example/decode")
IPC_LOCK = 1 << 14


def pair(namespace):
    return namespace.pod("kvferry/stage=prefill"), namespace.pod("kvferry/stage=decode")


def check_nixl(findings):
    for check in ("nixl", "ucx"):
        assert findings[check]["verdict"] == "ok", findings[check]
    assert findings["nixl"]["found"].endswith("libnixl_capi.so")


def sidecar_capabilities(pod):
    status = pod.run("cat", f"/proc/{pod.sidecar_pid()}/status", container="engine")
    return int(re.search(r"CapEff:\s(\w+)", status)[1], 16)


def test_the_example_serves_through_its_router_with_nixl_loaded(namespace):
    namespace.apply(render("example"))
    prefill, decode = pair(namespace)
    findings = decode.doctor("--peer", f"{prefill.address}:7400")
    check_nixl(findings)
    assert findings["peer"]["verdict"] == findings["path"]["verdict"] == "ok"
    assert sidecar_capabilities(decode) == IPC_LOCK
    outcome = complete(namespace.pod("app=router").address, "Through the router", None)
    assert (outcome["status"], outcome["exact"]) == ("loaded", True), outcome


def test_a_library_that_the_image_lacks_is_noticed_and_named(namespace):
    objects = render("sidecar")
    (sidecar,) = templates(objects)["engine"]["spec"]["initContainers"]
    sidecar["command"] = ["sh", "-ec", 'rm /usr/lib/*/libssl.so.3; exec kvferry "$0"']
    sidecar["securityContext"] = {"runAsUser": 0}
    # The pod is ready all the same, so only `check_nixl` stands between this and a release.
    namespace.apply(objects)
    findings = namespace.pod("app=engine").doctor()
    with pytest.raises(AssertionError, match=r"libssl\.so\.3"):
        check_nixl(findings)


@pytest.mark.parametrize("transport", ["nixl", "tcp"])
def test_a_handoff_between_two_pods_is_exact(namespace, transport):
    namespace.apply(render(*STAGES, settings={"KVFERRY_TRANSPORT": transport}))
    assert check_handoff(*pair(namespace)) == transport


def test_the_baseline_variant_runs_where_it_is_enforced(namespace):
    namespace.enforce_baseline()
    settings = {"KVFERRY_TRANSPORT": "nixl"}
    namespace.apply(render(*STAGES, components=["baseline"], settings=settings))
    prefill, decode = pair(namespace)
    assert sidecar_capabilities(decode) == 0
    assert check_handoff(prefill, decode) == "nixl"


def test_the_sidecar_runs_in_the_engines_container(namespace):
    settings = {"KVFERRY_TRANSPORT": "nixl"}
    namespace.apply(render(*STAGES, components=["one-container"], settings=settings))
    prefill, decode = pair(namespace)
    assert list(decode.containers) == ["engine"]
    check_nixl(decode.doctor(container="engine"))
    assert check_handoff(prefill, decode) == "nixl"


def test_the_sidecar_finds_the_driver_where_gke_puts_it(namespace, tmp_path):
    """The stand-in for the driver shows that the loader finds it, and nothing about a GPU."""
    objects = render("daemonset", components=["gke"], settings={"CUDA_VISIBLE_DEVICES": "0"})
    (driver,) = (
        v for v in templates(objects)["kvferry"]["spec"]["volumes"] if v["name"] == "driver"
    )
    driver["hostPath"]["path"] = str(shutil.copytree(library.build(), tmp_path / "lib64", True))
    namespace.kubectl("label", "node", "node", "cloud.google.com/gke-accelerator=none")
    namespace.apply(objects)
    findings = namespace.pod("app=kvferry").doctor()
    assert findings["memlock"]["found"] == "unlimited"
    assert findings["driver"]["verdict"] == "ok", findings["driver"]
    assert "cuda_copy" in findings["ucx"]["found"]


def engines_for_the_daemonset():
    """The example's engines, without their sidecars, and with what the manual says they need."""
    manual = (ROOT / "docs/guides/deployment.md").read_text()
    needs = yaml.safe_load(re.search(r"```yaml\n(spec:\n  hostPID.*?)```", manual, re.S)[1])["spec"]
    (needed,) = needs.pop("containers")
    # Nothing here has a lease to wait for when it is deleted.
    needed["lifecycle"]["preStop"]["sleep"]["seconds"] = 1
    engines = list(of_kind(render(*STAGES), "Deployment").values())
    for template in templates(engines).values():
        (engine,) = template["spec"]["containers"]
        template["spec"] = needs | {"containers": [engine | needed]}
    return engines


def test_a_daemonset_serves_its_nodes_engines_and_other_pods(namespace):
    namespace.apply(render("daemonset"))
    check_nixl(namespace.pod("app=kvferry").doctor())
    namespace.apply(engines_for_the_daemonset())
    prefill, decode = pair(namespace)
    assert check_handoff(prefill, decode) == "local"

    # Tickets name the node's address and the host port, which outlast the sidecar's pod.
    namespace.kubectl("rollout", "restart", "daemonset/kvferry")
    namespace.rolled_out("daemonset/kvferry")
    successor = namespace.pod("app=kvferry")
    eventually(lambda: len(successor.status()["ranks"]) == 2, "both engines to attach again")
    namespace.kubectl("delete", "deployment/decode-engine")
    namespace.apply(render("example/decode"))
    assert check_handoff(prefill, namespace.pod("kvferry/stage=decode")) == "tcp"
    assert namespace.pod("kvferry/stage=prefill").containers["engine"]["restartCount"] == 0
