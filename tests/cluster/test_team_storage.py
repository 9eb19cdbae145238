"""A team's files are its own. The real volume binder runs, and the provisioners are simulated."""

import time

import pytest

from mlrack.kube.api.transport import ApiError
from mlrack.kube.objects import dig, name_of, object_stub
from mlrack.tasks.shared_storage.main import ClaimsBoundGate
from mlrack.tasks.shared_storage.volumes import nfs_folder_of_volume
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import converge, deploy, plan
from tests.support.lab import running_pod
from tests.support.users import claim_on, create_as_owner, pod, team

CLAIM, VOLUME = "PersistentVolumeClaim", "PersistentVolume"
NFS = {"kind": "nfs", "server": "nas.example.com", "path": "/srv/ml"}
IMAGES = {"name": "images", "path": "/srv/ml/images"}
OFF = ("gpu_operator", "kueue", "volcano", "trainer_v1", "trainer_v2", "pipelines", "local_path")


@pytest.fixture
def lab(sandbox, upstream):
    sandbox.data = {f"{name}_enabled": False for name in OFF}
    sandbox.data |= {"mirror": upstream, "only": "teams,shared_storage", "shared_storage": NFS}
    return sandbox


def sharing(*names):
    return [team(name, gpu=0, shared_claim=True) for name in names]


def volume_of(client, namespace, name="nfs-claim"):
    found = client.get("v1", CLAIM, name, namespace)
    assert found["status"]["phase"] == "Bound"
    return client.get("v1", VOLUME, found["spec"]["volumeName"])


def folder_of(client, namespace):
    return str(nfs_folder_of_volume(volume_of(client, namespace)).path)


def delete(client, kind, name, namespace=None):
    client.delete(client.get("v1", kind, name, namespace))
    eventually(lambda: client.get("v1", kind, name, namespace) is None)


def stays_unbound(client, pending):
    """The binder works in order, so it has judged `pending` once a later claim has its volume."""
    later = client.create(claim_on("ml-jobs", f"after-{name_of(pending)}"))
    eventually(lambda: dig(client.reread(later), "status", "phase") == "Bound")
    return dig(client.reread(pending), "status", "phase") != "Bound"


def said(done):
    return " ".join(done.output.split())


def test_a_team_has_its_own_folder_and_reads_the_data_sets(lab):
    client = lab.client()
    lab.data["teams"] = [*sharing("vision", "speech"), team("robots", gpu=0)]
    lab.data["shared_storage"] = NFS | {"datasets": [IMAGES]}
    converge(lab)
    assert plan(lab) == []
    for name in ("vision", "speech", "ml-jobs"):
        assert (
            folder_of(client, name) == f"/srv/ml/volumes/{name}/{name_of(volume_of(client, name))}"
        )
    assert client.get("v1", CLAIM, "nfs-claim", "robots") is None
    assert volume_of(client, "robots", "images")["spec"]["mountOptions"] == ["ro"]

    # Another team's volume cannot be had while it is bound, released, or freed for its claim.
    theirs, folder = name_of(volume_of(client, "vision")), folder_of(client, "vision")
    thief = create_as_owner(client, claim_on("speech", "thief", volumeName=theirs))
    assert stays_unbound(client, thief)
    delete(client, CLAIM, "nfs-claim", "vision")
    eventually(lambda: dig(client.get("v1", VOLUME, theirs), "status", "phase") == "Released")
    second = create_as_owner(client, claim_on("speech", "second", volumeName=theirs))
    assert stays_unbound(client, second)
    converge(lab)
    assert folder_of(client, "vision") == folder
    assert dig(client.reread(thief), "status", "phase") == "Pending"

    # A data set that is withdrawn goes, but only where no pod reads it any more.
    reader = running_pod(client, "reader", "ml-jobs", claim="images")
    assert "Pod/ml-jobs/reader" in said(converge(lab, shared_storage=NFS))
    assert client.get("v1", CLAIM, "images", "robots") is None
    assert client.get("v1", VOLUME, "mlrack.robots.images") is None
    assert volume_of(client, "ml-jobs", "images") and client.reread(reader)

    # A team's own claim with a data set's name is left alone, or prune would delete it later.
    own = create_as_owner(client, claim_on("robots", "images"))
    # A namespace that is made anew gets no files of the earlier one.
    time.sleep(1)  # Kubernetes stamps objects in whole seconds.
    delete(client, "Namespace", "vision")
    done = converge(lab)
    assert "robots/images" in said(done) and "mlrack" not in str(client.reread(own)["metadata"])
    assert "from an earlier namespace" in said(done)
    assert folder_of(client, "vision") != folder and client.get("v1", VOLUME, theirs)


def test_a_claim_on_the_whole_export_stays_and_gets_nothing_new_to_see(lab):
    client = lab.client()
    # These are the volumes that version 0.2.0 made.
    old = NFS | {"whole_export": ["vision", "ml-jobs"]}
    converge(lab, teams=sharing("vision"), shared_storage=old)
    root = volume_of(client, "vision")
    lab.data["shared_storage"] = share = NFS | {"whole_export": ["ml-jobs"]}
    done = converge(lab, teams=sharing("vision"))
    assert done.changed == [] and "through the claim vision/nfs-claim" in said(done)

    lab.data["teams"], before = sharing("vision", "speech"), len(mlrack_writes(lab))
    refused = deploy(lab, shared_storage=share | {"datasets": [IMAGES]})
    assert (refused.returncode, mlrack_writes(lab)[before:]) == (1, [])
    assert "/srv/ml/volumes through the claim vision/nfs-claim, so it is no place" in said(refused)
    assert "/srv/ml/images through the claim vision/nfs-claim, so it is no place" in said(refused)

    lab.data["shared_storage"] = share | {"claims_path": "/srv/teams"}
    converge(lab)
    assert folder_of(client, "speech").startswith("/srv/teams/volumes/speech/")
    assert volume_of(client, "vision") == root

    delete(client, CLAIM, "nfs-claim", "vision")
    delete(client, VOLUME, name_of(root))
    # A claim that names the volume which mlrack once made does not bring that volume back.
    forged = client.get("v1", CLAIM, "nfs-claim", "speech")["metadata"]["labels"]
    bait = claim_on("vision", "nfs-claim", volumeName=name_of(root))
    bait["metadata"]["labels"] = forged
    client.create(bait)
    assert [each for each in plan(lab) if name_of(root) in str(each)] == []
    delete(client, CLAIM, "nfs-claim", "vision")
    converge(lab)
    assert folder_of(client, "vision").startswith("/srv/teams/volumes/vision/")


def test_the_sites_own_driver_and_classes_open_nothing(lab):
    client = lab.client()
    driver = object_stub("storage.k8s.io/v1", "CSIDriver", "nfs.csi.k8s.io")
    by_name = object_stub("storage.k8s.io/v1", "StorageClass", "by-name")
    by_name |= {"provisioner": "nfs.csi.k8s.io", "parameters": {"subDir": "${pvc.metadata.name}"}}
    for obj in (driver | {"spec": {"fsGroupPolicy": "File"}}, by_name):
        client.create(obj, manager="kubectl-create")
    converge(lab, teams=[team("vision", gpu=0)], shared_storage=NFS | {"whole_export": "ml-jobs"})

    with pytest.raises(ApiError, match="exceeded quota"):
        create_as_owner(client, claim_on("vision", "volumes", storageClassName="by-name"))

    def is_admitted(group, read_only):
        source = {"claimName": "nfs-claim", "readOnly": read_only}
        trial = pod("ml-jobs")
        trial["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": source}]
        trial["spec"]["securityContext"] = {"fsGroup": group}
        try:
            return bool(client.create(trial, dry_run=True))
        except ApiError as error:
            assert "would change the group and mode" in error.message
            return False

    eventually(lambda: not is_admitted(100, False))
    assert is_admitted(100, True) and is_admitted(None, False)

    # Their driver does not run, so a new folder is never made. The run says what it reported.
    pending = claim_on("vision", "nfs-claim")
    gate, uid = ClaimsBoundGate(pending), client.create(pending)["metadata"]["uid"]
    assert not gate.check(client).faults
    event = object_stub("v1", "Event", "failure", "vision") | {"reason": "ProvisioningFailed"}
    event |= {"involvedObject": {"namespace": "vision", "uid": uid}, "message": "permission denied"}
    client.create(event)
    [fault] = gate.check(client).faults
    assert fault.reason == "permission denied" and "make folders" in fault.remedy

    # Any claim could bind a volume that is reserved for none.
    free = object_stub("v1", VOLUME, "by-hand")
    free["spec"] = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}}
    free["spec"]["nfs"] = {"server": NFS["server"], "path": "/srv"}
    client.create(free)
    delete(client, CLAIM, "nfs-claim", "vision")
    refused = deploy(lab, teams=sharing("vision", "speech"))
    assert refused.returncode == 1 and "by-hand (which any claim can bind)" in said(refused)
