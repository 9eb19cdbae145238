"""The nightly rebuild, as the timers of `mlrack init` run it, and who hears of it."""

import configparser
import json
import shlex
from pathlib import Path

import pytest

from mlrack.kube.history import KEPT, add_run_to_history, read_history
from mlrack.sandbox.hosts import host_file_system
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import BIN, DEPLOY, deploy, finish, kubectl, mlrack, new_site, start
from tests.support.lab import admitted_job, is_running
from tests.support.sampling import sampled
from tests.support.states import assert_same_state, claims, kill_after, state, work, wreckage
from tests.support.submitting import job
from tests.support.webhook import webhook

DRIVER = "580.173.02"
REBUILD = (BIN / "mlrack", "rebuild", "inventory", "-y")
PROGRAMS_AND_FITTINGS = {
    *("APIService", "ClusterRole", "ClusterRoleBinding", "ConfigMap", "Deployment", "Role"),
    *("RoleBinding", "Secret", "Service", "ServiceAccount", "StatefulSet"),
}
OWN_COMPONENTS = """
from mlrack.deploy import component
from mlrack.operations import kubernetes


def server(name):
    own = {"app": name}
    pod = {"containers": [{"name": "main", "image": "example.com/server:1"}]}
    template = {"metadata": {"labels": own}, "spec": pod}
    spec = {"selector": {"matchLabels": own}, "template": template}
    metadata = {"name": name, "namespace": "default"}
    ports = {"type": "NodePort", "selector": own, "ports": [{"port": 80}]}
    return [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec},
        {"apiVersion": "v1", "kind": "Service", "metadata": dict(metadata), "spec": ports},
    ]


@component("hub", "Hub", requires=["local_path"])
def hub(site):
    kubernetes.apply("server", server("hub"))


@component("wiki", "Wiki", rebuild=True)
def wiki(site):
    kubernetes.apply("server", server("wiki"))


hub()
wiki()
prune()"""
KEYS = ("v1", "Secret", "mlpipeline-minio-artifact", "kubeflow")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return new_site(tmp_path_factory.mktemp("sites"), "our 100% site")


@pytest.fixture(scope="module")
def lab(module_deployed):
    return module_deployed


def unit(site, name):
    parser = configparser.ConfigParser(strict=False)  # It reads %% as systemd does.
    parser.read(site / "systemd" / name)
    return parser


def run_unit(sandbox, site, name, **data):
    """Its outcome, and its report."""
    service = unit(site, f"mlrack-{name}.service")["Service"]
    folder = Path(service["WorkingDirectory"])
    done = finish(start(sandbox, *shlex.split(service["ExecStart"]), cwd=folder, **data))
    return done, json.loads((folder / "reports" / f"{name}.json").read_text())


def metrics(file):
    lines = file.read_text().splitlines()
    return {name: float(value) for name, value in (s.split() for s in lines if s[0] != "#")}


def controllers(sandbox):
    found = sandbox.client().list("apps/v1", "Deployment")
    return {each["metadata"]["name"]: each["metadata"]["uid"] for each in found}


def host_files(sandbox):
    trees = (host_file_system(sandbox.folder, node).path("/etc") for node in sandbox.nodes)
    return {path: path.lstat().st_mtime_ns for tree in trees for path in tree.rglob("*")}


@pytest.mark.parametrize(
    ("slip", "named"),
    [
        ({"kueue_enabeld": True}, "kueue_enabeld"),
        ({"volcano_source": "gone.yaml"}, "gone.yaml"),
    ],
)
def test_a_rebuild_that_could_not_deploy_writes_nothing_and_is_heard_of(lab, site, slip, named):
    writes = mlrack_writes(lab)
    with webhook() as hook:
        done, report = run_unit(lab, site, "rebuild", notify=hook.url, **slip)
    assert (done.returncode, report["success"], mlrack_writes(lab)) == (1, False, writes)
    [message] = hook.messages
    assert "rebuild failed" in message["title"] and named in message["message"]


def test_it_takes_down_and_brings_back_under_one_lock_and_keeps_data_and_hosts(lab, site, tmp_path):
    client, file, writes = lab.client(), tmp_path / "mlrack.prom", len(mlrack_writes(lab))
    before, old, hosts = state(lab), controllers(lab), host_files(lab)
    data, secret = claims(lab), client.get(*KEYS)["data"]

    done, report = run_unit(lab, site, "rebuild", metrics_file=file, notify="json://127.0.0.1:1")

    assert done.returncode == 0, done.output
    assert_same_state(lab, before)
    assert (claims(lab), client.get(*KEYS)["data"], host_files(lab)) == (data, secret, hosts)
    stayed = {name for name, uid in controllers(lab).items() if uid == old[name]}
    assert stayed and all(name.startswith("gpu-operator") for name in stayed)
    locking = [write for write in mlrack_writes(lab)[writes:] if "/mlrack-lock" in write]
    assert [write.split()[0] for write in locking].count("delete") == 1
    assert (report["format"], report["command"], report["success"]) == (1, "rebuild", True)
    steps = [step["name"] for step in report["steps"]]
    assert steps.index("Remove the components") < steps.index("Kueue") < steps.index("Verify")
    removed = {c["subject"].split("/")[0] for c in report["changes"] if c["action"] == "delete"}
    assert {"Deployment", "Service", "APIService"} <= removed <= PROGRAMS_AND_FITTINGS
    assert not any(value in json.dumps(report) for value in secret.values())
    assert metrics(file)["mlrack_drift_changes"] == 0


@pytest.mark.slow
def test_the_drift_timer_tells_once_and_a_failure_keeps_the_last_figures(lab, site, tmp_path):
    file = tmp_path / "mlrack.prom"
    kubectl(lab, "delete", "priorityclass", "training-priority")
    with webhook() as hook:
        for _ in range(2):
            assert (
                run_unit(lab, site, "drift", metrics_file=file, notify=hook.url)[0].returncode == 2
            )
        good = metrics(file)
        assert deploy(lab, kueue_enabeld=True, metrics_file=file, notify=hook.url).returncode == 1
    assert [message["type"] for message in hook.messages] == ["warning", "failure"]
    assert "PriorityClass/training-priority" in hook.messages[0]["message"]
    assert good["mlrack_drift_changes"] == good['mlrack_last_run_success{command="plan"}'] == 1
    assert metrics(file).items() >= {
        *good.items(),
        ('mlrack_last_run_success{command="deploy"}', 0),
    }


def test_while_a_job_runs_it_only_converges_and_a_held_driver_is_no_failure(lab, site):
    client, old = lab.client(), controllers(lab)
    *_, pod = admitted_job(client, cluster_queue="gpu-clusterqueue")
    with webhook() as hook:
        done, report = run_unit(lab, site, "rebuild", gpu_driver_version=DRIVER, notify=hook.url)
    assert (done.returncode, report["success"]) == (3, True), done.output
    assert "PyTorchJob/ml-jobs/train" in done.stdout and "Held back" in done.stdout
    assert "failure" not in [message["type"] for message in hook.messages]
    assert controllers(lab) == old and is_running(client, pod)
    assert client.get("scheduling.k8s.io/v1", "PriorityClass", "training-priority")


@pytest.fixture(scope="module")
def kill_points(clone_deployed, new_module_sandbox):
    """Kueue's controller, then nine points from a rebuild's first writes to its last."""
    sandbox = clone_deployed(new_module_sandbox)
    done = finish(start(sandbox, *REBUILD))
    assert done.returncode == 0, done.output
    writes = len(work(sandbox))
    sandbox.down()
    return ["/deployments/kueue-controller-manager", *(3 + (writes - 6) * n // 8 for n in range(9))]


@pytest.mark.parametrize("point", sampled(range(10), in_ci=[0, 6]))
def test_the_next_run_finishes_one_that_was_killed_and_the_history_shows_both(
    kill_points, deployed, point
):
    before, data = state(deployed), claims(deployed)
    kill_after(deployed, REBUILD, kill_points[point])

    done = finish(start(deployed, *REBUILD))

    assert done.returncode == 0, done.output
    assert_same_state(deployed, before)
    assert claims(deployed) == data
    writes = work(deployed)
    runs = json.loads(mlrack(deployed, "history", "inventory", "--json").stdout)["runs"]
    outcomes = [(run["command"], run["success"]) for run in runs]
    assert outcomes == [("deploy", True), ("rebuild", None), ("rebuild", True)]
    assert runs[0]["changes"]["kueue"] and "@" in runs[0]["who"] and work(deployed) == writes


def test_what_might_not_come_back_is_not_taken_down(deployed):
    client = deployed.client()
    # This comes before the cordon, which may give every component a reason of its own.
    restarting = mlrack(deployed, "rebuild", "inventory", gpu_driver_version=DRIVER).output
    assert "not reinstalled: the deploy has to restart something on a node" in restarting
    [mysql] = client.list("v1", "Pod", "kubeflow", labels="app=mysql")
    kubectl(deployed, "cordon", mysql["spec"]["nodeName"])
    ignored = [{"kind": "Deployment", "name": "volcano-scheduler", "fields": ["spec.replicas"]}]
    image = [{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "a/b:1"}]
    patch = {"target": {"kind": "Deployment"}, "operations": image}
    edits = {"ignore_fields": ignored, "trainer_v1_patches": patch}

    done = mlrack(deployed, "rebuild", "inventory", **edits)

    assert done.returncode == 1 and "Give -y" in done.output and mlrack_writes(deployed) == []
    for words in (
        "Pipelines is not reinstalled: Deployment/kubeflow/",
        "Volcano is not reinstalled: the fields that `ignore_fields` names",
        "Trainer v1 is not reinstalled: it gets images",
    ):
        assert words in done.output


def renewed(sandbox, old):
    now = controllers(sandbox)
    assert now.keys() == old.keys()
    return {name for name in old if now[name] != old[name]}


def edit_deploy_file(site, old, new):
    file = site / "deploy.py"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def test_what_has_no_backup_and_the_sites_own_components_stay(deployed, tmp_path):
    site, client, folder = new_site(tmp_path), deployed.client(), tmp_path / "backups"
    edit_deploy_file(site, "\nprune()", OWN_COMPONENTS)
    assert finish(start(deployed, *DEPLOY, cwd=site)).returncode == 0
    old, services = controllers(deployed), client.list("v1", "Service", "default")
    kubectl(deployed, "delete", "priorityclass", "training-priority")

    done = finish(start(deployed, *REBUILD, cwd=site, backup_folder=folder))  # No MySQL runs here.

    assert done.returncode == 1 and "No backup was made" in done.output, done.output
    assert client.get("scheduling.k8s.io/v1", "PriorityClass", "training-priority")
    assert renewed(deployed, old) >= {"wiki", "kueue-controller-manager"}
    assert not renewed(deployed, old) & {"hub", "local-path-provisioner", "mysql", "ml-pipeline"}
    assert client.list("v1", "Service", "default") == services


def test_the_deploy_follows_a_take_down_that_fails_and_one_that_fails_puts_all_back(
    deployed, tmp_path
):
    site, client, old = new_site(tmp_path), deployed.client(), controllers(deployed)
    for pod in client.list("v1", "Pod", "kueue-system"):
        client.patch(pod, {"metadata": {"finalizers": ["example.com/never"]}})
    stop = "from pyinfra.operations import server\nserver.shell(['false'])\n"
    edit_deploy_file(site, "hosts.inotify()", f"{stop}hosts.inotify()")

    done = finish(start(deployed, *REBUILD, cwd=site, wait_timeout=10))

    assert done.returncode == 1 and "The removal has failed. Timed out" in done.output
    assert "server.shell" in done.output.rpartition("The removal has failed")[2], done.output
    assert "kueue-controller-manager" in renewed(deployed, old)
    eventually(lambda: wreckage(deployed) == [])
    client.create(job("PyTorchJob", "afterwards", "ml-jobs"))


def test_a_drained_database_stops_only_the_backup(deployed, tmp_path):
    client = deployed.client()
    [mysql] = client.list("v1", "Pod", "kubeflow", labels="app=mysql")
    drained = mlrack(deployed, "node", "drain", "inventory", mysql["spec"]["nodeName"], "-y")
    assert drained.returncode == 0, drained.output
    old = controllers(deployed)

    done = finish(start(deployed, *REBUILD, backup_folder=tmp_path))

    assert done.returncode == 3 and "No backup was made" in done.stdout, done.output
    assert "kueue-controller-manager" in renewed(deployed, old)
    assert "mysql" not in renewed(deployed, old)


def test_a_host_that_cannot_be_reached_does_not_stop_the_deploy(deployed):
    old = controllers(deployed)
    host_file_system(deployed.folder, "gpu-2").write("/run/off", "")
    kubectl(deployed, "delete", "priorityclass", "training-priority")

    done = finish(start(deployed, *REBUILD))

    assert done.returncode == 1 and "gpu-2 cannot be reached" in done.output, done.output
    assert not renewed(deployed, old)
    assert deployed.client().get("scheduling.k8s.io/v1", "PriorityClass", "training-priority")


def test_the_history_is_bounded_and_outlives_damage(lab):
    client = lab.client()
    kubectl(lab, "-n", "kube-system", "patch", "cm", "mlrack-history", "-p", '{"data": null}')
    assert "No run has changed" in mlrack(lab, "history", "inventory").stdout
    run = {"started": "", "who": "", "command": "", "success": True, "changes": {}, "error": None}
    for number in range(1, KEPT + 3):
        add_run_to_history(client, {"id": number, **run})
    assert [run["id"] for run in read_history(client)] == list(range(3, KEPT + 3))


@pytest.mark.parametrize("name", ["drift", "rebuild"])
def test_each_timer_has_a_schedule_and_takes_its_commands_answer_for_success(site, name):
    assert unit(site, f"mlrack-{name}.timer")["Timer"]["OnCalendar"]
    status = unit(site, f"mlrack-{name}.service")["Service"]["SuccessExitStatus"]
    assert status == {"drift": "2", "rebuild": "3"}[name]
