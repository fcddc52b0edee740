"""The fabric that an outcome names does not depend on who connected first."""

import os
import subprocess
from subprocess import PIPE

import pytest

from harness import Handoff
from harness.operate import showing_gpus


@pytest.mark.parametrize(("env", "fabric"), [({"UCX_TLS": "tcp"}, "tcp"), ({}, "shm")])
def test_a_sidecar_names_its_fabric_to_a_peer_that_has_read_from_it(cluster, env, fabric):
    producer, consumer = cluster.pair("nixl", env=env)
    back = (
        cluster.attach(consumer.sidecar, "kv_producer"),
        cluster.attach(producer.sidecar, "kv_consumer"),
    )
    for ranks in ((producer, consumer), back):
        handoff = Handoff(*ranks, 100).offer()
        outcome = handoff.load().result(30)
        assert outcome.status == "loaded"
        assert outcome.fabric == fabric
        handoff.check()


@pytest.mark.parametrize(
    ("transport", "tls", "route"),
    [
        ("nixl", "tcp", ("nixl", "tcp")),
        ("nixl", "tcp,cma", ("nixl", "shm")),
        ("nixl", "^cuda", ("nixl", "shm")),
        ("nixl", "^cuda_copy,sm", ("nixl", "tcp")),
        ("auto", "tcp,cma", ("nixl", "shm")),
        ("auto", "tcp", ("tcp", "tcp")),
    ],
)
def test_ucx_tls_needs_no_cuda_copy_where_sysfs_shows_a_gpu(cluster, transport, tls, route):
    # Both share one namespace, since shared memory does not cross two user namespaces.
    with subprocess.Popen([*showing_gpus("echo"), "cat"], stdin=PIPE, stdout=PIPE) as machine:
        machine.stdout.readline()
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        prefix = ["nsenter", f"--target={machine.pid}", "--mount", *user]
        ranks = cluster.pair(transport, env={"UCX_TLS": tls}, prefix=prefix)
    handoff = Handoff(*ranks, 100).offer()
    outcome = handoff.check_loaded(handoff.load())
    assert (outcome.transport, outcome.fabric) == route
