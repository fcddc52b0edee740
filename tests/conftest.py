import pytest

from harness import Cluster


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster
