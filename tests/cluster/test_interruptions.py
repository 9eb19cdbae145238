"""Runs that are cut short and then completed, and what stops an upgrade before it begins."""

import itertools
import random
import re
from types import SimpleNamespace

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
from tests.support.sampling import sampled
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
#: Likewise with the full Kubeflow: the snapshot's name and settings, then the command and its own.
KUBEFLOW_RUNS = {
    "install": ("empty", None, DEPLOY, {}),
    "move": ("standalone", STANDALONE, DEPLOY, {"move_pipelines": "without-backup"}),
    "uninstall": ("kubeflow", KUBEFLOW, UNINSTALL, {}),
}
POINTS = 20
#: CI's points lie late, since the repeated kills fall in the first half of each run.
KILLS = sampled(itertools.product(RUNS, range(POINTS)), in_ci=[("upgrade", 14), ("uninstall", 17)])
#: Each of Kubeflow's runs, with how often it is killed.
KUBEFLOW_KILLS = sampled(itertools.product(KUBEFLOW_RUNS, (2, 7)), in_ci=[("uninstall", 2)])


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
    return done


@pytest.fixture(scope="module")
def undisturbed(at, new_module_sandbox):
    """`undisturbed(name)` has that run's `.output`, its count of `.writes` and end `.state`."""
    known = {}

    def run(name):
        if name not in known:
            sandbox = at(RUNS[name][0], new_module_sandbox)
            done = complete(sandbox, RUNS[name][1])
            eventually(lambda: wreckage(sandbox) == [])
            known[name] = SimpleNamespace(
                output=done.output, writes=len(work(sandbox)), state=state(sandbox)
            )
            sandbox.down()
        return known[name]

    return run


def test_an_upgrade_by_way_of_another_operator_gives_the_driver_by_turns(undisturbed):
    output = undisturbed("upgrade").output
    steps = re.findall(r"(v26\.3\.3): GPU Operator: operator|(gpu-\d) takes driver", output)
    assert ["".join(step) for step in steps] == ["v26.3.3", "gpu-1", "gpu-2"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_is_killed_again_and_again_ends_the_same(at, undisturbed, new_sandbox, name):
    calm, (release, command) = undisturbed(name), RUNS[name]
    sandbox = at(release, new_sandbox)
    for _ in range(2):
        kill_after(sandbox, command, calm.writes // 4)
    complete(sandbox, command)
    assert_same_state(sandbox, calm.state)


@pytest.mark.parametrize(("name", "point"), KILLS)
def test_a_run_that_is_killed_anywhere_ends_the_same(at, undisturbed, new_sandbox, name, point):
    calm, (release, command) = undisturbed(name), RUNS[name]
    sandbox = at(release, new_sandbox)
    killed = kill_after(sandbox, command, 1 + (calm.writes - 3) * point // (POINTS - 1))
    complete(sandbox, command)
    drop_lock_of(sandbox, killed)
    assert_same_state(sandbox, calm.state)


@pytest.mark.parametrize(("name", "kills"), KUBEFLOW_KILLS)
def test_a_run_of_kubeflow_that_is_killed_all_along_ends_the_same(
    snapshot, new_sandbox, upstream, name, kills
):
    origin, before, command, told = KUBEFLOW_RUNS[name]

    def prepare(made):
        return before and converge(made, **before, mirror=upstream)

    calm, sandbox = (new_sandbox(snapshot=snapshot(origin, prepare)) for _ in range(2))
    calm.data = sandbox.data = {**KUBEFLOW, **told, "mirror": upstream}
    complete(calm, command)
    eventually(lambda: wreckage(calm) == [])
    share, chance = len(work(calm)) // (kills + 1), random.Random(name)

    # A kill lands late. The points count from the first run's start, or the delays would add up
    # and leave too few writes for the last kill.
    for turn in range(1, kills + 1):
        point = turn * share - chance.randint(0, share // 2)
        kill_after(sandbox, command, max(1, point - len(work(sandbox))))
    complete(sandbox, command)

    assert_same_state(sandbox, state(calm))
    assert command != DEPLOY or plan(sandbox) == []


@pytest.mark.parametrize("name", sampled(RUNS, in_ci=["upgrade"]))
def test_a_run_outlives_a_restart_of_the_api_server(at, undisturbed, new_sandbox, name):
    calm, (release, command) = undisturbed(name), RUNS[name]
    sandbox = at(release, new_sandbox)
    process = start_until(sandbox, command, lambda made: len(made) >= calm.writes // 3)
    sandbox.restart_api_server()
    done = finish(process)
    assert done.returncode == 0, done.output
    assert_same_state(sandbox, calm.state)


def test_a_downgrade_of_pipelines_is_refused(at, releases, new_sandbox):
    sandbox = at(NEW, new_sandbox)
    done = deploy(sandbox, **releases[OLD])
    assert done.returncode == 1 and "downgrade from 2.17.0 to 2.15.0" in " ".join(
        done.output.split()
    )
    assert work(sandbox) == []


@pytest.fixture(scope="module")
def old(at, new_module_sandbox):
    """A cluster with the old release, to which no deploy writes. The last test spoils it."""
    return at(OLD, new_module_sandbox)


def test_the_plan_calls_out_the_driver_and_the_version_between(old):
    done = mlrack(old, "plan", "inventory")
    assert done.returncode == 2
    assert "GPU Operator v26.3.3" in done.stdout and "580.105.08 to 595.91.07" in done.stdout


def test_a_missing_release_is_no_upgrade(old, tmp_path, monkeypatch):
    site = new_site(tmp_path)
    (site / "group_data" / "all.py").unlink()
    monkeypatch.delitem(old.data, "stack_release")
    done = finish(start(old, *DEPLOY, cwd=site))
    assert done.returncode == 1 and 'stack_release = "2026.08"' in " ".join(done.output.split())
    assert work(old) == []


def test_an_upgrade_is_refused_for_a_stored_version_and_held_for_a_job(old):
    client = old.client()
    (job,) = read_documents(CHECKOUT / "examples" / "jobs" / "trainjob.yaml")
    client.create({**job, "metadata": {"name": "train", "namespace": "ml-jobs"}})
    crd = client.get("apiextensions.k8s.io/v1", "CustomResourceDefinition", "tfjobs.kubeflow.org")
    (current,) = crd["spec"]["versions"]
    versions = [{**current, "storage": False}, {**current, "name": "v1beta2"}]
    let_through = plan(old, upgrade_with_jobs=True)
    held = {change["component"] for change in plan(old) if change["action"] == "held"}
    assert held == {"trainer_v2", "kueue"}
    assert "held" not in {change["action"] for change in let_through}

    client.patch(crd, {"spec": {"versions": versions}})
    assert "stored as v1beta2" in " ".join(deploy(old).output.split())
    assert work(old) == []
