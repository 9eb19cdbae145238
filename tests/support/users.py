"""What a user may do, found out by doing it in that user's name."""

from mlrack.kube.api.transport import ApiError
from mlrack.kube.objects import dig
from tests.support.clusters import eventually

RUNNER = "system:serviceaccount:kubeflow:pipeline-runner"
_TRAIN_JOB = {
    "apiVersion": "trainer.kubeflow.org/v1alpha1",
    "kind": "TrainJob",
    "metadata": {"name": "trial"},
    "spec": {"runtimeRef": {"name": "torch-distributed"}},
}


def team(name, gpu=1, **more):
    return {"name": name, "owner": f"{name}@example.com", "quota": {"gpu": gpu}, **more}


def can_train(client, user, namespace):
    path = f"/apis/trainer.kubeflow.org/v1alpha1/namespaces/{namespace}/trainjobs"
    return _allowed(client, user, "POST", path, _TRAIN_JOB, query={"dryRun": "All"})


def can_list(client, user, namespace, resource, api="api/v1"):
    return _allowed(client, user, "GET", f"/{api}/namespaces/{namespace}/{resource}")


def await_quota(client, namespace):
    """Admission goes by a quota's status, which a controller fills in."""

    def counted():
        quotas = client.list("v1", "ResourceQuota", namespace)
        return quotas and all(
            dig(quota, "status", "used", default={}).keys()
            == dig(quota, "spec", "hard", default={}).keys()
            for quota in quotas
        )

    eventually(counted)


def pod(namespace, **limits):
    container = {"name": "main", "image": "registry.example.com/job:v1"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "trial", "namespace": namespace},
        "spec": {"containers": [{**container, "resources": {"limits": limits}}]},
    }


def claim(namespace, name="results"):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    }


def create_as_owner(client, obj):
    """Create the object in the name of the owner of its team."""
    namespace = obj["metadata"]["namespace"]
    path = client.resource("v1", obj["kind"]).path(namespace)
    headers = {"Impersonate-User": f"{namespace}@example.com"}
    return client.transport.request("POST", path, obj, headers=headers).json()


def claim_on(namespace, name, **spec):
    """Return a claim on shared storage's StorageClass."""
    wanted = claim(namespace, name)
    wanted["spec"] |= {"accessModes": ["ReadWriteMany"], "storageClassName": "nfs-csi", **spec}
    return wanted


def _allowed(client, user, *request, **options):
    try:
        client.transport.request(*request, headers={"Impersonate-User": user}, **options)
    except ApiError as error:
        if error.status != 403 or " cannot " not in error.message:
            raise
        return False
    return True
