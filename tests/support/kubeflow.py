"""An existing Kubeflow: its real manifests, and a stand-in for its Profile controller."""

import threading
from contextlib import contextmanager, suppress

from mlrack.kube.objects import annotations, dig, named
from mlrack.kube.transport import ApiError
from tests.support.clusters import CHECKOUT, eventually
from tests.support.deploying import kubectl
from tests.support.needs import require

RBAC = "rbac.authorization.k8s.io/v1"
EXISTING = CHECKOUT.parent / "shared" / "existing"


def install_kubeflow(sandbox, namespace_labels):
    require(EXISTING.is_dir(), "Kubeflow's manifests need ../shared/existing")
    client = sandbox.client()
    home = named("v1", "Namespace", "kubeflow")
    home["metadata"]["labels"] = namespace_labels
    client.create(home, manager="kubectl-create")
    for name in ("istio-crds", "roles", "profiles", "dex"):
        kubectl(sandbox, "apply", "--server-side", "-f", EXISTING / f"kubeflow-26.03-{name}.yaml")
        if name == "istio-crds":
            kubectl(sandbox, "wait", "--for=condition=Established", "crd", "--all", "--timeout=3m")
    eventually(lambda: sandbox.client().resource("kubeflow.org/v1", "Profile"))


@contextmanager
def profile_controller(sandbox):
    """Like the real one, it leaves a namespace alone whose annotation names another owner."""
    client, stop = sandbox.client(), threading.Event()

    def run():
        while not stop.wait(0.3):
            for profile in client.list("kubeflow.org/v1", "Profile"):
                with suppress(ApiError):
                    _reconcile(client, profile)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _reconcile(client, profile):
    name, owner = profile["metadata"]["name"], profile["spec"]["owner"]

    def owned(obj, **noted):
        reference = {key: profile[key] for key in ("apiVersion", "kind")}
        reference |= {"name": name, "uid": profile["metadata"]["uid"], "controller": True}
        obj["metadata"] |= {"ownerReferences": [reference], "annotations": noted}
        return obj

    namespace = client.get("v1", "Namespace", name)
    if namespace is None:
        client.create(owned(named("v1", "Namespace", name), owner=owner["name"]), manager="manager")
    elif annotations(namespace).get("owner") != owner["name"]:
        return
    quota = owned(named("v1", "ResourceQuota", "kf-resource-quota", name))
    client.apply({**quota, "spec": dig(profile, "spec", "resourceQuotaSpec")}, manager="manager")
    if binding := client.get(RBAC, "RoleBinding", "namespaceAdmin", name):
        client.patch(binding, {"subjects": [owner]}, manager="manager")
    else:
        binding = named(RBAC, "RoleBinding", "namespaceAdmin", name)
        binding["roleRef"] = {"kind": "ClusterRole", "name": "kubeflow-admin"}
        binding["subjects"] = [owner]
        client.create(owned(binding, user=owner["name"], role="admin"), manager="manager")
