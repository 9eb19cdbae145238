"""Runs that are cut short and then completed, and what stops an upgrade before it begins."""

import random
import re

import pytest

from mlrack.yamlfile import read_documents
from tests.support.clusters import CHECKOUT, eventually
from tests.support.deploying import (
    BIN,
    DEPLOY,
    converge,
    deploy,
    finish,
    mlrack,
    new_site,
    plan,
    start,
)
from tests.support.full_kubeflow import KUBEFLOW, STANDALONE
from tests.support.releases import NEW, OLD, versioned_standins
from tests.support.states import (
    assert_same_state,
    drop_lock_of,
    kill_after,
    start_until,
    state,
    work,
    wreckage,
)

UNINSTALL = (BIN / "mlrack", "uninstall", "inventory", "-y")
#: Each run: what is installed before it, and its command.
RUNS = {"install": (None, DEPLOY), "upgrade": (OLD, DEPLOY), "uninstall": (NEW, UNINSTALL)}
POINTS = 20
#: Likewise with the full Kubeflow, and with the settings of the command.
KUBEFLOW_RUNS = {
    "install": (None, DEPLOY, {}),
    "move": (STANDALONE, DEPLOY, {"move_pipelines": "without-backup"}),
    "uninstall": (KUBEFLOW, UNINSTALL, {}),
}

each_run = pytest.mark.parametrize(
    "name",
    ["install", *(pytest.param(name, marks=pytest.mark.slow) for name in ("upgrade", "uninstall"))],
)


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return versioned_standins(tmp_path_factory.mktemp("releases"))


@pytest.fixture(scope="module")
def at(releases, snapshot):
    """`at(release, new_sandbox)`: a cluster with that release, and the settings of the new one."""

    def clone(release, factory):
        def install(made):
            if release:
                converge(made, **releases[release])

        # A copy even when empty, since the record names the nodes by their UIDs.
        sandbox = factory(snapshot=snapshot(release or "empty", install))
        sandbox.data = releases[NEW]
        return sandbox

    return clone


def complete(sandbox, command):
    done = finish(start(sandbox, *command))
    assert done.returncode == 0, done.output


@pytest.fixture(scope="module")
def undisturbed(at, new_module_sandbox):
    """For a run: the number of its writes, and the state that it ends in."""
    known = {}

    def run(name):
        if name not in known:
            sandbox = at(RUNS[name][0], new_module_sandbox)
            complete(sandbox, RUNS[name][1])
            eventually(lambda: wreckage(sandbox) == [])
            known[name] = len(work(sandbox)), state(sandbox)
            sandbox.down()
        return known[name]

    return run


def test_an_upgrade_by_way_of_another_operator_gives_the_driver_by_turns(at, new_sandbox):
    output = converge(at(OLD, new_sandbox)).output
    steps = re.findall(r"(v26\.3\.3): GPU Operator: operator|(gpu-\d) takes driver", output)
    assert ["".join(step) for step in steps] == ["v26.3.3", "gpu-1", "gpu-2"]


@each_run
def test_a_run_that_is_killed_again_and_again_ends_the_same(at, undisturbed, new_sandbox, name):
    (writes, expected), (release, command) = undisturbed(name), RUNS[name]
    sandbox = at(release, new_sandbox)
    for _ in range(2):
        kill_after(sandbox, command, writes // 4)
    complete(sandbox, command)
    assert_same_state(sandbox, expected)


@pytest.mark.slow
@pytest.mark.parametrize("point", range(POINTS))
@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_is_killed_anywhere_ends_the_same(at, undisturbed, new_sandbox, name, point):
    (writes, expected), (release, command) = undisturbed(name), RUNS[name]
    sandbox = at(release, new_sandbox)
    killed = kill_after(sandbox, command, 1 + (writes - 3) * point // (POINTS - 1))
    complete(sandbox, command)
    drop_lock_of(sandbox, killed)
    assert_same_state(sandbox, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", KUBEFLOW_RUNS)
def test_a_run_of_kubeflow_that_is_killed_all_along_ends_the_same(
    snapshot, new_sandbox, upstream, name
):
    before, command, told = KUBEFLOW_RUNS[name]

    def prepare(made):
        return before and converge(made, **before, mirror=upstream)

    calm, sandbox = (new_sandbox(snapshot=snapshot(f"kubeflow-{name}", prepare)) for _ in range(2))
    calm.data = sandbox.data = {**KUBEFLOW, **told, "mirror": upstream}
    complete(calm, command)
    eventually(lambda: wreckage(calm) == [])
    writes, chance = len(work(calm)), random.Random(name)

    for _ in range(7):
        kill_after(sandbox, command, chance.randint(writes // 16, writes // 8))
    complete(sandbox, command)

    assert_same_state(sandbox, state(calm))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_outlives_a_restart_of_the_api_server(at, undisturbed, new_sandbox, name):
    (writes, expected), (release, command) = undisturbed(name), RUNS[name]
    sandbox = at(release, new_sandbox)
    process = start_until(sandbox, command, lambda made: len(made) >= writes // 3)
    sandbox.restart_api_server()
    done = finish(process)
    assert done.returncode == 0, done.output
    assert_same_state(sandbox, expected)


@pytest.mark.slow
def test_an_upgrade_is_refused_for_a_stored_version_and_held_for_a_job(at, new_sandbox):
    sandbox = at(OLD, new_sandbox)
    client = sandbox.client()
    (job,) = read_documents(CHECKOUT / "examples" / "jobs" / "trainjob.yaml")
    client.create({**job, "metadata": {"name": "train", "namespace": "ml-jobs"}})
    crd = client.get("apiextensions.k8s.io/v1", "CustomResourceDefinition", "tfjobs.kubeflow.org")
    (current,) = crd["spec"]["versions"]
    old = [{**current, "storage": False}, {**current, "name": "v1beta2"}]
    let_through = plan(sandbox, upgrade_with_jobs=True)
    held = {change["component"] for change in plan(sandbox) if change["action"] == "held"}
    assert held == {"trainer_v2", "kueue"}
    assert "held" not in {change["action"] for change in let_through}

    client.patch(crd, {"spec": {"versions": old}})
    assert "stored as v1beta2" in " ".join(deploy(sandbox).output.split())
    assert work(sandbox) == []


@pytest.mark.slow
def test_the_plan_calls_out_the_driver_and_the_version_between(at, new_sandbox):
    done = mlrack(at(OLD, new_sandbox), "plan", "inventory")
    assert done.returncode == 2
    assert "GPU Operator v26.3.3" in done.stdout and "580.105.08 to 595.91.07" in done.stdout


@pytest.mark.slow
def test_a_downgrade_of_pipelines_is_refused(at, releases, new_sandbox):
    sandbox = at(NEW, new_sandbox)
    done = deploy(sandbox, **releases[OLD])
    assert done.returncode == 1 and "downgrade from 2.17.0 to 2.15.0" in " ".join(
        done.output.split()
    )
    assert work(sandbox) == []


@pytest.mark.slow
def test_a_missing_release_is_no_upgrade(at, new_sandbox, tmp_path):
    sandbox, site = at(OLD, new_sandbox), new_site(tmp_path)
    (site / "group_data" / "all.py").unlink()
    sandbox.data.pop("stack_release", None)
    done = finish(start(sandbox, *DEPLOY, cwd=site))
    assert done.returncode == 1 and 'stack_release = "2026.08"' in " ".join(done.output.split())
    assert work(sandbox) == []
