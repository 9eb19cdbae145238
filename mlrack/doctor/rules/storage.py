"""Explain why a PersistentVolumeClaim does not bind, or a volume does not mount."""

from collections.abc import Iterator

from mlrack.doctor.expectations import PROVISIONERS, VolumeProvisioner
from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.layout import pending_claims
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.troubled_pods import pods_with_matching_messages
from mlrack.kube.objects import Obj, Ref, annotations, creation_timestamp, dig, name_of


@rule("storage-class-missing", rank=705, for_members=True)
def find_missing_storage_classes(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for claim in pending_claims(cluster):
        name = claim["spec"].get("storageClassName")
        if name and not claim["spec"].get("volumeName") and not cluster.find("StorageClass", name):
            yield Finding(
                qualified_name(claim),
                f"It asks for the storage class {name}, which does not exist.",
                [f"the classes: {', '.join(map(name_of, cluster.all('StorageClass'))) or 'none'}"],
                "Create the class, or recreate the claim with another class.",
                cluster.kubectl("get", "storageclass"),
                needs=[
                    qualified_name(claim),
                    *(each.component for each in _provisioners_of_claim(claim)),
                ],
            )


@rule("volume-released", rank=710)
def find_claims_on_released_volumes(cluster: ClusterSnapshot) -> Iterator[Finding]:
    released = [
        v for v in cluster.all("PersistentVolume") if dig(v, "status", "phase") == "Released"
    ]
    for claim in pending_claims(cluster):
        for volume in released:
            former = dig(volume, "spec", "claimRef", default={})
            same = (former.get("namespace"), former.get("name")) == Ref.of(claim)[2:]
            wanted = claim["spec"].get("volumeName")
            provisioned = "pv.kubernetes.io/provisioned-by" in annotations(volume)
            if wanted == name_of(volume) or (same and not wanted and not provisioned):
                patch = '{"spec":{"claimRef":{"uid":null,"resourceVersion":null}}}'
                yield Finding(
                    qualified_name(claim),
                    "Its volume still belongs to an earlier claim, which was deleted.",
                    [f"{qualified_name(volume)} is Released"],
                    "Free the volume for this claim. Its data stays.",
                    cluster.kubectl("patch", "-p", patch, on=volume),
                )


@rule("claim-unbound", rank=715, for_members=True)
def find_unbound_claims(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for claim in pending_claims(cluster):
        node = annotations(claim).get("volume.kubernetes.io/selected-node")
        said = [f"{e.get('reason')}: {e.get('message')}" for e in cluster.events(claim)[:1]]
        # A claim with no selected node and no warning is only waiting for its first pod.
        if said or (node and cluster.age(creation_timestamp(claim)) > 300):
            yield Finding(
                qualified_name(claim),
                "No volume has been made for it.",
                said or [f"it is Pending for a pod on {node}"],
                " ".join(
                    [
                        "Read the provisioner's log.",
                        *(p.advice for p in _provisioners_of_claim(claim)),
                    ]
                ),
                cluster.kubectl("describe", on=claim),
                needs=[
                    *(qualified_name(claim), f"volumes on {node}"),
                    *(each.component for each in _provisioners_of_claim(claim)),
                    *(f"new pods in {each.namespace}" for each in _provisioners_of_claim(claim)),
                ],
            )


@rule("mount-failed", rank=720, for_members=True)
def find_failed_volume_mounts(cluster: ClusterSnapshot) -> Iterator[Finding]:
    pattern = r"mount failed: exit status|FailedAttachVolume|CSI drivers"
    for troubled, evidence in pods_with_matching_messages(cluster, pattern):
        if dig(troubled.pod, "status", "phase") != "Pending" or troubled.failing_container_status:
            continue
        if "helper program" in evidence[-1]:
            cause = f"{troubled.node} has no NFS client."
            remedy = (
                "Install nfs-common or nfs-utils. With shared_storage set, a deploy installs it."
            )
        else:
            cause = "A volume cannot be mounted."
            remedy = "Check that the node reaches the server, and that the export allows it."
        yield troubled.finding(cause, evidence, remedy, depends_on=[f"mounts on {troubled.node}"])


@rule("efs-outside-aws", rank=725)
def find_efs_driver_outside_aws(cluster: ClusterSnapshot) -> Iterator[Finding]:
    driver = cluster.find("DaemonSet", "efs-csi-node", "kube-system")
    if not driver or dig(driver, "status", "numberReady"):
        return
    nodes = cluster.all("Node")
    if not any(dig(node, "spec", "providerID", default="").startswith("aws:") for node in nodes):
        pods = [pod for pod in cluster.all("Pod") if name_of(pod).startswith("efs-csi-")]
        yield Finding(
            qualified_name(driver),
            "The EFS driver needs EC2's metadata, and these nodes are not in AWS.",
            ["none of its pods is ready", "no node has an AWS provider ID"],
            "Mount the file system as plain NFS, at the address of a mount target.",
            cluster.kubectl("describe", on=driver),
            breaks=[*map(qualified_name, pods), *(f"mounts on {name_of(node)}" for node in nodes)],
        )


def _provisioners_of_claim(claim: Obj) -> list[VolumeProvisioner]:
    wanted = claim["spec"].get("storageClassName")
    return [each for each in PROVISIONERS if each.storage_class == wanted]
