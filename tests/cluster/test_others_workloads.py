"""Drains and rollouts meet the pods of other operators, and nodes that are off."""

import pytest

from mlrack.kube.objects import is_condition_true, object_stub
from mlrack.kube.pod_roles import SAFE_TO_EVICT, is_service_pod
from mlrack.kube.pods import images_of, pods_of
from tests.support.clusters import eventually
from tests.support.deploying import STANDINS, mlrack
from tests.support.lab import is_running, running_pod
from tests.support.staged_cluster import (
    EVERYWHERE,
    workload,
)


def controlled_by(owner, uid="0", **metadata):
    api, _, kind = owner.rpartition("/")
    reference = {"apiVersion": api, "kind": kind, "name": "owner", "uid": uid, "controller": True}
    return {"ownerReferences": [reference], **metadata}


LONGHORN, POSTGRES = "longhorn.io/v1beta2/InstanceManager", "postgresql.cnpg.io/v1/Cluster"


@pytest.mark.parametrize(
    ("owner", "restart", "metadata", "service"),
    [
        (LONGHORN, "Never", {}, True),
        (POSTGRES, "Always", {}, True),
        (POSTGRES, "Always", {"annotations": {SAFE_TO_EVICT: "false"}}, False),
        (POSTGRES, "Always", {"labels": {"kueue.x-k8s.io/queue-name": "a"}}, False),
        ("ray.io/v1/RayCluster", "Always", {}, False),
        ("example.com/v1/SweepJob", "Always", {}, False),
        ("example.com/v1/Simulation", "OnFailure", {}, False),
        ("example.com/v1/Proxy", "Never", {"annotations": {SAFE_TO_EVICT: "true"}}, True),
        ("argoproj.io/v1alpha1/Workflow", "Never", {"annotations": {SAFE_TO_EVICT: "true"}}, False),
    ],
)
def test_a_service_is_told_from_a_job_whichever_operator_owns_it(
    cluster, owner, restart, metadata, service
):
    pod = object_stub("v1", "Pod", "pod", "default") | {"spec": {"restartPolicy": restart}}
    pod["metadata"] |= controlled_by(owner, **metadata)
    assert is_service_pod(cluster.client, pod) == service


@pytest.mark.parametrize(
    "owner",
    [
        "example.com/v1/SweepJob",
        "kubernetes.dask.org/v1/DaskWorkerGroup",
        "flink.apache.org/v1beta1/FlinkDeployment",
    ],
)
def test_a_deployment_is_work_if_a_job_or_a_computation_controls_it(cluster, owner):
    workers = workload("workers")
    workers["metadata"] |= controlled_by(owner)
    [of_job], [of_service] = (
        pods_of(cluster.client, cluster.run(w)) for w in (workers, workload("web"))
    )

    assert is_service_pod(cluster.client, of_service) and not is_service_pod(cluster.client, of_job)


def test_a_daemon_sets_rollout_passes_a_node_that_is_off(cluster):
    client = cluster.client
    agent = cluster.run(workload("agent", "DaemonSet", tolerations=EVERYWHERE))
    cluster.sandbox.set_node_power("gpu-2", on=False)
    try:
        # The node controller does this once it has missed the kubelet's heartbeats.
        [away] = (pod for pod in pods_of(client, agent) if pod["spec"]["nodeName"] == "gpu-2")
        unready = {"conditions": [{"type": "Ready", "status": "False"}]}
        client.patch(away, {"status": unready}, subresource="status")
        eventually(lambda: client.reread(agent)["status"].get("numberUnavailable"), 20)
        changed = workload("agent", "DaemonSet", image="newer", tolerations=EVERYWHERE)
        client.patch(agent, {"spec": changed["spec"]})
        deleted, ready_then = client.delete, []

        def delete(pod):
            ready_then.append(
                sum(is_condition_true(each, "Ready") for each in pods_of(client, agent))
            )
            return deleted(pod)

        client.delete = delete
        cluster.wait(agent)

        ready = [pod for pod in pods_of(client, agent) if is_condition_true(pod, "Ready")]
        assert [images_of(pod) for pod in ready] == [["registry.example.com/newer:1"]] * 2
        assert ready_then == [2, 2]
    finally:
        cluster.sandbox.set_node_power("gpu-2", on=True)


def test_a_drain_evicts_longhorn_and_waits_for_ray(cluster):
    """This test comes last, since it leaves a node drained."""
    client, data = cluster.client, {**STANDINS, "wait_timeout": 1}
    storage = running_pod(client, "manager", "default", metadata=controlled_by(LONGHORN))
    ray = running_pod(client, "ray", "default", metadata=controlled_by("ray.io/v1/RayCluster"))

    waited = mlrack(cluster.sandbox, "node", "drain", "inventory", "gpu-1", "-y", **data)
    assert waited.returncode == 1 and "ray" in waited.output and "manager" not in waited.output
    assert is_running(client, ray) and is_running(client, storage)

    client.delete(ray, gracePeriodSeconds=0)
    drained = mlrack(cluster.sandbox, "node", "drain", "inventory", "gpu-1", "-y", **STANDINS)
    assert drained.returncode == 0 and not client.reread(storage), drained.output
