"""Prepare a volume on shared storage, so that its driver can erase the volume's folder."""

from mlrack.kube.client import Client
from mlrack.kube.objects import Obj, dig, name_of, object_stub

from .volumes import NFS_DRIVER

_DELETION_SECRET = "volume.kubernetes.io/provisioner-deletion-secret"
_NAMESPACE = "kube-system"


def pass_mount_options_to_deletion(client: Client, volume: Obj) -> None:
    """Have the NFS driver use the volume's mount options when it mounts the export to erase it.

    A request to delete a volume carries no mount options, and some servers cannot be mounted
    without them. The driver reads them from a Secret, which Kubernetes deletes with the volume.
    """
    options = volume["spec"].get("mountOptions")
    if not options or dig(volume, "spec", "csi", "driver") != NFS_DRIVER:
        return
    secret = object_stub("v1", "Secret", f"mlrack-{name_of(volume)}", _NAMESPACE)
    owner = {"apiVersion": "v1", "kind": "PersistentVolume", "name": name_of(volume)}
    secret["metadata"]["ownerReferences"] = [owner | {"uid": volume["metadata"]["uid"]}]
    client.apply(secret | {"stringData": {"mountOptions": ",".join(options)}})
    marks = {
        f"{_DELETION_SECRET}-name": name_of(secret),
        f"{_DELETION_SECRET}-namespace": _NAMESPACE,
    }
    client.patch(volume, {"metadata": {"annotations": marks}})
