"""Drains on a busy cluster, and commands whose question stands while the cluster changes."""

import json
import subprocess

import pytest

from mlrack.kube.nodes import drain_state
from mlrack.kube.objects import condition, dig, is_condition_true, name_of, object_stub
from mlrack.kube.pods import UNFINISHED, workload_of
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import (
    BIN,
    ROOT,
    converge,
    data_options,
    environment,
    mlrack,
    plan,
)
from tests.support.lab import KUEUE, admitted_job, end, is_running, running_pod
from tests.support.nodes import cordoned, gpu_quota
from tests.support.real_kueue import needs_kueue, real_kueue
from tests.support.users import await_quota, team

MANAGER = "kueue-controller-manager"


def run_until(sandbox, words, *command, **data):
    """Start the command, and return it once it has printed these words. It can be answered."""
    options = data_options({**sandbox.data, **data})
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    process = subprocess.Popen(
        [BIN / command[0], *command[1:], *options],
        cwd=ROOT,
        env=environment(sandbox),
        stderr=subprocess.STDOUT,
        **pipes,
    )
    return read_until(process, words)


def read_until(process, words):
    said = b""
    while words.encode() not in said:
        said += (more := process.stdout.read1())
        assert more, said.decode()
    return process


def answer(process, text=b"y\n"):
    """Return the exit status and the rest of the output."""
    output, _ = process.communicate(text, timeout=600)
    assert b"Traceback" not in output, output.decode()
    return process.returncode, " ".join(output.decode().split())


def manager(client):
    pods = client.list("v1", "Pod", "kueue-system", fields=UNFINISHED)
    found = [pod for pod in pods if workload_of(pod).name == MANAGER]
    assert found, "its ReplicaSet has not made a pod yet"
    return found[0]


def state_of(client, name):
    return drain_state(client.get("v1", "Node", name))


def reclaims(client):
    queues = client.list(KUEUE, "ClusterQueue")
    return {dig(queue, "spec", "preemption", "reclaimWithinCohort") for queue in queues}


def test_a_drain_admits_nothing_spares_its_job_and_waits_for_the_controllers(deployed):
    client = deployed.client()
    deployed.data["teams"] = [team("vision", gpu=2)]
    converge(deployed)
    away = manager(client)["spec"]["nodeName"]
    job, before = running_pod(client, "train", gpus=1, nodeName=away), len(mlrack_writes(deployed))

    drain = run_until(deployed, "still run", "mlrack", "node", "drain", "inventory", away, "-y")

    # With the team's two, these are the other node's four GPUs.
    assert gpu_quota(client) == {"gpu": 2} and reclaims(client) == {"Never"}
    writes = [w for w in mlrack_writes(deployed)[before:] if "queues/" in w or "/nodes/" in w]
    order = [write.rpartition("/")[2] for write in writes if "volcano" not in write]
    assert order == [away, "team-vision", "gpu-clusterqueue", away] and cordoned(client) == {away}

    deployed.set_node_power(away, on=False)
    read_until(drain, "it is not Ready, and these may still run: Pod/ml-jobs/train")
    deployed.set_node_power(away, on=True)

    assert is_running(client, job) and state_of(client, away) == "draining"

    no_pods = object_stub("v1", "ResourceQuota", "no-pods", "kueue-system")
    client.create(no_pods | {"spec": {"hard": {"pods": "0"}}})
    await_quota(client, "kueue-system")
    end(client, job)
    read_until(drain, f"the controllers that left {away}: Deployment/kueue-system/{MANAGER}")
    client.delete(no_pods)
    status, output = answer(drain)

    assert status == 0 and f"{away} is drained" in output, output
    assert is_condition_true(manager(client), "Ready")
    assert gpu_quota(client) == {"gpu": 2} and reclaims(client) == {"Any"}


def test_the_second_of_two_drains_is_refused_and_the_first_returns_once_the_other_is_dead(deployed):
    client = deployed.client()
    claim = client.get("v1", "PersistentVolumeClaim", "mysql-pv-claim", "kubeflow")
    last = claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"]
    [first] = {"gpu-1", "gpu-2"} - {last}
    asking = run_until(deployed, "[y/N]", "mlrack", "node", "drain", "inventory", last)
    assert mlrack(deployed, "node", "drain", "inventory", first, "-y").returncode == 0

    status, output = answer(asking)

    assert status == 1 and "No other node would take" in output, output
    assert cordoned(client) == {first} and not state_of(client, last)

    deployed.set_node_power(last, on=False)
    for pod in client.list("v1", "Pod", fields=f"spec.nodeName={last}"):
        if workload_of(pod) and workload_of(pod).kind == "Deployment":
            client.delete(pod, gracePeriodSeconds=0)  # As Kubernetes does after five minutes.
    eventually(lambda: condition(manager(client), "PodScheduled").get("reason") == "Unschedulable")

    findings = json.loads(mlrack(deployed, "doctor", "inventory", "--json").stdout)["findings"]

    [drained] = [finding for finding in findings if finding["rule"] == "node-drained"]
    assert drained["command"].startswith(f"mlrack node return {first}")
    assert "controller-down" in {each["rule"] for each in drained["consequences"]}

    done = mlrack(deployed, "node", "return", "inventory", first, "-y")

    assert done.returncode == 0 and f"{first} is in service" in done.output, done.output
    assert f"GPU check on {first}" in done.output
    assert not cordoned(client) and manager(client)["spec"]["nodeName"] == first


def test_a_job_or_a_claim_that_arrives_during_the_question_is_not_lost(deployed):
    client = deployed.client()
    uninstall = run_until(deployed, "[y/N]", "mlrack", "uninstall", "inventory", "--delete-data")
    claim = object_stub("v1", "PersistentVolumeClaim", "thesis", "ml-jobs")
    room = {"requests": {"storage": "1Gi"}}
    client.create(claim | {"spec": {"accessModes": ["ReadWriteOnce"], "resources": room}})

    status, output = answer(uninstall)

    assert status == 1 and "also delete PersistentVolumeClaim/ml-jobs/thesis" in output, output
    assert client.reread(claim)

    image = "/spec/template/spec/containers/0/image"
    newer = [{"op": "replace", "path": image, "value": f"example.com/{MANAGER}:v1.0.1"}]
    patches = {"target": {"kind": "Deployment", "name": MANAGER}, "operations": newer}
    command = ("pyinfra", "inventory", "deploy.py")
    deploy = run_until(deployed, "Press enter", *command, kueue_patches=patches)
    admitted_job(client, cluster_queue="gpu-clusterqueue")

    status, output = answer(deploy, b"\n")

    assert status == 1 and "has to be held back: its change from" in output, output
    assert plan(deployed) == []


def submit(client, name, namespace="ml-jobs", gpus=1, node=None):
    main = {"name": "main", "image": "example.com/work:1"}
    main["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    pod = {"containers": [main], "restartPolicy": "Never"}
    pod["nodeSelector"] = {"kubernetes.io/hostname": node} if node else {}
    job = object_stub("batch/v1", "Job", name, namespace)
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "gpu-queue"}
    return client.create(job | {"spec": {"template": {"spec": pod}}})


def runs(client, job):
    return dig(client.reread(job), "status", "ready") == 1


@pytest.mark.slow
@needs_kueue
def test_the_real_kueue_admits_no_job_for_a_draining_node_and_preempts_none(
    deployed_upstream, tmp_path
):
    sandbox, client = deployed_upstream, deployed_upstream.client()
    sandbox.data["teams"] = [team("vision", gpu=2)]
    converge(sandbox)
    sandbox.set_faults(pods={"example.com/work": "Running"})
    with real_kueue(sandbox, tmp_path):
        leaving = [submit(client, f"leaving-{n}", node="gpu-1") for n in range(4)]
        staying = [submit(client, f"staying-{n}", node="gpu-2") for n in range(2)]
        eventually(lambda: all(runs(client, job) for job in (*leaving, *staying)))
        waiting = [submit(client, f"waiting-{n}") for n in range(4)]
        command = ("mlrack", "node", "drain", "inventory", "gpu-1", "-y")
        drain = run_until(sandbox, "still run", *command)
        promised = submit(client, "promised", "vision", gpus=2)

        def was_considered():
            workloads = client.list(KUEUE, "Workload", "vision")
            return any(condition(workload, "QuotaReserved") for workload in workloads)

        eventually(was_considered)
        workloads = client.list(KUEUE, "Workload")
        assert [name_of(each) for each in workloads if condition(each, "Evicted")] == []
        for job in leaving:
            client.delete(job)
        status, output = answer(drain)

        assert status == 0, output
        eventually(lambda: runs(client, promised))
        assert all(runs(client, job) for job in staying)
        assert not any(dig(client.reread(job), "status", "startTime") for job in waiting)
