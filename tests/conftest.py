"""Fixtures for all of mlrack's own tests."""

import os
from pathlib import Path

import pytest

from mlrack.masking.registry import REGISTERED
from mlrack.suggestions import CHOSEN
from tests.support import by_hand
from tests.support.clusters import CHECKOUT, MIRROR, Sandboxes
from tests.support.deploying import STANDINS, converge
from tests.support.full_kubeflow import KUBEFLOW
from tests.support.lab import LAB
from tests.support.needs import require

#: What `make test` runs, beside tests that are marked `quick`.
QUICK = (
    *("unit", "cluster/test_engine.py", "cluster/test_prune.py"),
    *("hosts/test_crio.py", "hosts/test_preparation.py"),
)
#: The groups that take minutes. They start first, so that no worker ends long after the others.
LONGEST = (
    "node",
    "lab/test_small_cluster.py",
    "cluster/test_kubeflow_removal.py",
    "cluster/test_adoption.py",
    "cluster/test_kubeflow_move.py",
    "cluster/test_interruptions.py",
    "cluster/test_rebuild.py",
    "cluster/test_rebuild_in_use.py",
    "cluster/test_mixed_lab.py",
    "cluster/test_full_kubeflow.py",
    "cluster/test_released.py",
    "hosts/test_reboot.py",
    "cluster/test_waits.py",
    "cluster/test_install.py",
)


def pytest_sessionstart():
    """The tests deploy to `inventory` with -y, and a checkout may have been made a real site."""
    hosts = Path("inventory/hosts.py")
    if (CHECKOUT / hosts).read_bytes() != (CHECKOUT / "mlrack/new_site" / hosts).read_bytes():
        pytest.exit(f"{hosts} has been edited. Run the tests in a fresh clone.", returncode=1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the quick tests, give each group to one worker, and put the longest groups first."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
        if any(item.path.is_relative_to(CHECKOUT / "tests" / path) for path in QUICK):
            item.add_marker("quick")
    ranks = {group: rank for rank, group in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(_group_of(item), len(ranks)))


def _group_of(item):
    """Return the name of the tests that share this one's cluster: its file, or the real node's."""
    path = item.path.relative_to(CHECKOUT / "tests")
    return "node" if path.is_relative_to("node") else path.as_posix()


@pytest.fixture(autouse=True)
def no_registered_secrets():
    """A secret that an earlier test registered would be hidden even where masking is broken."""
    REGISTERED.clear()


@pytest.fixture(autouse=True)
def no_chosen_cluster():
    """An inventory that an earlier test loaded would show in the commands that messages suggest."""
    CHOSEN.clear()


@pytest.fixture
def new_sandbox(tmp_path_factory):
    """`new_sandbox(gpu_nodes=3)` or `new_sandbox(snapshot=...)`: a cluster for this test."""
    with Sandboxes(tmp_path_factory) as sandboxes:
        yield sandboxes


@pytest.fixture(scope="module")
def new_module_sandbox(tmp_path_factory):
    with Sandboxes(tmp_path_factory) as sandboxes:
        yield sandboxes


@pytest.fixture
def sandbox(new_sandbox):
    return new_sandbox()


@pytest.fixture(scope="module")
def module_sandbox(new_module_sandbox):
    return new_module_sandbox()


@pytest.fixture(scope="session")
def snapshot(tmp_path_factory):
    """`snapshot(name, prepare)`: a snapshot of a new sandbox after `prepare(sandbox)`.

    It is made once in a run, by whichever worker asks first. Further options go to `Sandbox.up`.
    """
    from filelock import FileLock

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def make(name, prepare, **options):
        target, failed = shared / f"snapshot-{name}", shared / f"snapshot-{name}.failed"
        with FileLock(shared / f"snapshot-{name}.lock"):
            if failed.exists():
                pytest.fail(f"Snapshot {name} could not be made: {failed.read_text()}")
            if not target.exists():
                with Sandboxes(tmp_path_factory) as sandboxes:
                    try:
                        sandbox = sandboxes(**options)
                        prepare(sandbox)
                        sandbox.snapshot(target)
                    except Exception as error:
                        failed.write_text(str(error))  # Or every test would wait to fail anew.
                        raise
        return target

    return make


@pytest.fixture(scope="session")
def upstream():
    """A mirror of upstream's real manifests."""
    require(MIRROR.is_dir(), "upstream's manifests need ../shared/upstream or MLRACK_MIRROR")
    return MIRROR


@pytest.fixture(scope="session")
def clone_deployed(snapshot):
    """`clone_deployed(new_sandbox)`: a copy of a cluster with the stand-ins installed.

    With a name and settings, a copy of a cluster that was installed with those. Its `.data` holds
    the settings, and the commands in tests.support.deploying pass them on.
    """

    def clone(factory, name="standins", **data):
        data = data or STANDINS
        sandbox = factory(snapshot=snapshot(name, lambda sandbox: converge(sandbox, **data)))
        sandbox.data = dict(data)
        return sandbox

    return clone


@pytest.fixture
def deployed(clone_deployed, new_sandbox):
    return clone_deployed(new_sandbox)


@pytest.fixture(scope="module")
def module_deployed(clone_deployed, new_module_sandbox):
    return clone_deployed(new_module_sandbox)


@pytest.fixture(scope="session")
def clone_lab(snapshot, upstream):
    """`clone_lab(new_sandbox)`: a copy of a cluster that is deployed with `LAB`."""

    def prepare(sandbox):
        converge(sandbox, **STANDINS, **LAB, mirror=upstream)

    def clone(factory):
        sandbox = factory(snapshot=snapshot("lab", prepare))
        sandbox.data = {**STANDINS, **LAB, "mirror": upstream}
        return sandbox

    return clone


@pytest.fixture(scope="session")
def upstream_by_hand(snapshot, upstream):
    """A snapshot of a cluster that got upstream's manifests with helm and kubectl."""
    load = by_hand.from_mirror(upstream)
    return snapshot("upstream-by-hand", lambda sandbox: by_hand.follow_the_recipe(sandbox, load))


@pytest.fixture(scope="session")
def clone_kubeflow(clone_deployed, upstream):
    return lambda factory: clone_deployed(factory, "kubeflow", **KUBEFLOW, mirror=upstream)


@pytest.fixture
def deployed_kubeflow(clone_kubeflow, new_sandbox):
    return clone_kubeflow(new_sandbox)


@pytest.fixture
def deployed_upstream(clone_deployed, new_sandbox, upstream):
    return clone_deployed(new_sandbox, "upstream", mirror=upstream)
