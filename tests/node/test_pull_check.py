"""The pulls with which a rebuild learns that a real kubelet can get a workload's images again."""

import pytest

from mlrack.kube.objects import is_condition_true
from mlrack.kube.pods import pods_of
from mlrack.stack.pull_check import reasons_nodes_cannot_pull
from tests.support.clusters import eventually
from tests.support.gpu_sites import site_of

#: Nothing listens at this address of the node's own loopback.
IMAGE = "127.0.0.1:1/preloaded:1"
NAMESPACE = "pull-check"


@pytest.fixture(scope="module")
def workload(node):
    node.add_image(IMAGE, entrypoint=["sleep", "1000"])
    client, own = node.client(), {"app": "preloaded"}
    namespace = client.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
    )
    eventually(lambda: client.get("v1", "ServiceAccount", "default", NAMESPACE))
    pod = {"terminationGracePeriodSeconds": 0, "containers": [{"name": "main", "image": IMAGE}]}
    template = {"metadata": {"labels": own}, "spec": pod}
    deployment = client.create(
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "preloaded", "namespace": NAMESPACE},
            "spec": {"selector": {"matchLabels": own}, "template": template},
        }
    )
    eventually(lambda: any(is_condition_true(p, "Ready") for p in pods_of(client, deployment)))
    strictest = {"pod-security.kubernetes.io/enforce": "restricted"}
    client.patch(namespace, {"metadata": {"labels": strictest}})
    yield deployment
    client.delete(deployment)


def reasons(node, workload, **data):
    client = node.client()
    found = reasons_nodes_cannot_pull(site_of({}, client, **data), {"wiki": [workload]})
    assert len(client.list("v1", "Pod", NAMESPACE)) == 1
    return found


def test_an_image_whose_registry_is_down_is_named(node, workload):
    found = reasons(node, workload, wait_timeout=3)

    assert found["wiki"].startswith(f"{node.name} has not pulled {IMAGE}: ")


def test_a_site_with_preloaded_images_needs_no_registry(node, workload):
    assert reasons(node, workload, image_pull_policy="IfNotPresent") == {}
