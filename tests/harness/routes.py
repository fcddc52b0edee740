"""The three ways in which pages travel between two sidecars."""

from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Route:
    transport: str
    fabric: str
    #: What makes UCX choose that fabric.
    env: dict


#: Over TCP the producer writes. Over shared memory the consumer reads, as it does over RDMA.
ROUTES = {
    "tcp": Route("tcp", "tcp", {}),
    "nixl-writes": Route("nixl", "tcp", {"UCX_TLS": "tcp"}),
    "nixl-reads": Route("nixl", "shm", {"UCX_TLS": "tcp,cma"}),
}

#: For a test of what happens on a machine without a GPU, whatever this one has.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

every_route = pytest.mark.parametrize("route", ROUTES)


def went_by(outcome, route):
    return (outcome.transport, outcome.fabric) == (ROUTES[route].transport, ROUTES[route].fabric)
