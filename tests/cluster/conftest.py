from contextlib import ExitStack

import pytest

from tests.support.staged_cluster import StagedCluster


@pytest.fixture
def cluster(module_sandbox, upstream):
    """The module's cluster, in which all that a test stages is undone afterwards."""
    with ExitStack() as undo:
        yield StagedCluster(module_sandbox, undo)
