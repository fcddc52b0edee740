"""The manifests fit together, and their network policy admits whom it should.

The cluster in `pods` enforces no policy, so its rules are evaluated here.
"""

import json

import pytest
import yaml

from cluster.manifests import DEPLOY, expand, of_kind, render, sidecar_of, templates

PEER = {"kvferry/peer": "true"}
ROUTER = {"kvferry/router": "true"}
# llm-d's charts and the Gateway API give their pods these.
PICKER = {"llm-d-router-gateway": "pd-epp", "llm-d.ai/igw-mode": "llm-d-router-gateway"}
GATEWAY = {"gateway.networking.k8s.io/gateway-name": "inference"}


def labels_of(template):
    return template["metadata"]["labels"]


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert all(one["operator"] == "Exists" for one in expressions)
    has_keys = all(one["key"] in labels for one in expressions)
    return has_keys and selector.get("matchLabels", {}).items() <= labels.items()


def admits(policy, labels, port, namespace=None):
    """Whether a pod may connect. `namespace` is its namespace's name, if that is another one."""

    def is_source(source):
        (kind,) = source
        if kind == "namespaceSelector":
            return selects(source[kind], {"kubernetes.io/metadata.name": namespace})
        return kind == "podSelector" and not namespace and selects(source[kind], labels)

    def has_port(rule):
        ranges = rule.get("ports", [{"port": port}])
        return any(one["port"] <= port <= one.get("endPort", one["port"]) for one in ranges)

    return any(has_port(r) and any(map(is_source, r["from"])) for r in policy["spec"]["ingress"])


@pytest.mark.parametrize("folder", ["sidecar", "daemonset", "example", "llm-d", "dynamo"])
def test_the_policy_admits_what_serving_needs_and_keeps_the_sidecars_ports_for_peers(folder):
    objects = render(folder)
    for policy in of_kind(objects, "NetworkPolicy").values():
        # The sidecar, UCX, prefill's server, SGLang's bootstrap, torch's rendezvous and NCCL.
        for port in (7400, 7410, 7999, 8000, 8998, 29500, 32768, 60999):
            assert admits(policy, PEER, port)
        for router in (ROUTER, PICKER, GATEWAY):
            assert all(admits(policy, router, port) for port in (5557, 5558, 8000, 8998, 30000))
            assert not any(admits(policy, router, port) for port in (7400, 7410, 7999, 32768))
        assert admits(policy, {}, 9400, "monitoring")
        assert not admits(policy, {}, 7400, "monitoring")
        for port in (5557, 7400, 7410, 8000, 8998, 9400):
            assert not admits(policy, {"app": "other"}, port)
            assert not admits(policy, PEER, port, "other")
        for name, template in templates(objects).items():
            if name not in ("router", "frontend"):
                assert selects(policy["spec"]["podSelector"], labels_of(template))
                assert admits(policy, labels_of(template), 7400)


def test_the_examples_services_and_roles_fit_together():
    objects = render("example")
    pods = templates(objects)
    for name, service in of_kind(objects, "Service").items():
        selector = {"matchLabels": service["spec"]["selector"]}
        wanted = {"decode-engine", "prefill-engine"} if name == "kvferry-peers" else {name}
        assert {other for other in pods if selects(selector, labels_of(pods[other]))} == wanted
    for stage, role in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
        (engine,) = pods[f"{stage}-engine"]["spec"]["containers"]
        variables = {one["name"]: one["value"] for one in engine["env"]}
        config = json.loads(expand(engine["args"][1], variables))
        assert config["kv_role"] == role
        assert config["kv_connector_extra_config"]["reuse"] is True
        socket = config["kv_connector_extra_config"]["socket"]
        assert socket == sidecar_of(objects, f"{stage}-engine", "")[1]["KVFERRY_SOCKET"]


@pytest.mark.parametrize("base, workload", [("sidecar", "engine"), ("daemonset", "kvferry")])
def test_the_cache_has_a_size_that_is_requested_and_a_service_that_finds_it(base, workload):
    objects = render(base, components=["cache"])
    container, variables = sidecar_of(objects, workload, "10.0.0.5")
    size, requested = variables["KVFERRY_CACHE_SIZE"], container["resources"]["requests"]["memory"]
    assert int(size.removesuffix("GiB")) < int(requested.removesuffix("Gi"))
    name, port = variables["KVFERRY_REUSE_FROM"].split(":")
    service = of_kind(objects, "Service")[name]["spec"]
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
    assert variables["KVFERRY_LISTEN"].endswith(f":{port}")
    assert selects({"matchLabels": service["selector"]}, labels_of(templates(objects)[workload]))


def test_llm_ds_router_finds_both_stages_and_its_sidecar_finds_the_engine():
    pods = templates(render("llm-d"))
    values = yaml.safe_load((DEPLOY / "llm-d/router-values.yaml").read_text())
    for stage in ("prefill", "decode"):
        labels = labels_of(pods[f"{stage}-engine"])
        assert selects(values["router"]["modelServers"], labels)
        assert labels["llm-d.ai/role"] == stage
    decode = pods["decode-engine"]["spec"]
    (engine,), (_, routing) = decode["containers"], decode["initContainers"]
    (port,) = (one["value"] for one in engine["env"] if one["name"] == "HTTP_PORT")
    assert f"--model-server-port={port}" in routing["args"]
    assert engine["ports"] == [{"name": "http", "containerPort": int(port)}]


def test_dynamos_workers_get_their_settings_and_hear_from_the_frontend():
    objects = render("dynamo")
    (graph,), (settings,) = of_kind(objects, "DynamoGraphDeployment"), of_kind(objects, "ConfigMap")
    (policy,) = of_kind(objects, "NetworkPolicy").values()
    assert admits(policy, {"nvidia.com/dynamo-graph-deployment-name": graph}, 40000)
    assert admits(policy, {}, 9090, "monitoring")
    for stage in ("prefill", "decode"):
        (worker,) = templates(objects)[stage]["spec"]["containers"]
        assert worker["envFrom"] == [{"configMapRef": {"name": settings}}]
        # The operator may sort them, and each can use only those before it.
        variables = {}
        for one in sorted(worker["env"], key=lambda one: one["name"]):
            variables[one["name"]] = expand(one.get("value", "10.0.0.5"), variables)
        assert variables["KVFERRY_LISTEN"] == "[10.0.0.5]:7400"
