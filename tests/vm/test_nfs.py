"""Teams' files on a real NFS server, in pods that a real kubelet runs."""

import pytest

from mlrack.kube.api.transport import ApiError
from mlrack.kube.objects import dig, name_of, object_stub
from mlrack.tasks.shared_storage.volumes import NFS_DRIVER
from tests.support.clusters import eventually, mlrack_writes
from tests.support.users import await_quota, claim_on, create_as_owner, team
from tests.support.vm import ADDRESS, PATIENCE
from tests.support.vm_nfs import DRIVER_PROGRAMS, EXPORT, NfsSite

IMAGES = f"{EXPORT}/images"
SETTINGS = {
    "gpu_operator_enabled": False,
    "local_path_enabled": False,
    "teams": [team(name, gpu=0, shared_claim=True) for name in ("vision", "speech", "robots")],
    "shared_storage": {
        "kind": "nfs",
        "server": ADDRESS,
        "path": EXPORT,
        "datasets": [{"name": "images", "path": IMAGES}],
        "whole_export": ["ml-jobs"],
    },
}
#: Each team's folder has a file `notes`, which holds the team's name.
READ_ALL_NOTES = "find /data -name notes -exec cat {} + | sort; echo end"


@pytest.fixture(scope="module")
def site(upstream, vm, tmp_path_factory):
    site = NfsSite(vm, tmp_path_factory.mktemp("nfs"))
    site.start_server()
    # No file mode protects this, since a pod may run as root and the server trusts root.
    vm.write(f"{IMAGES}/labels", "cat")
    with site.deployed(**SETTINGS, mirror=upstream):
        await_quota(site.client, "vision")
        assert site.run("vision", "echo vision >/data/notes", runAsUser=1000) == ""
        for name in ("speech", "robots"):
            vm.write(f"{site.folder(name)}/notes", f"{name}\n")
        yield site


@pytest.fixture
def real_driver(site):
    if not site.has_driver:
        pytest.skip(f"MLRACK_CONTROLLERS names no folder with {', '.join(DRIVER_PROGRAMS)}")


def test_a_member_has_written_to_the_teams_own_folder_on_the_server(site):
    folder = f"{EXPORT}/volumes/vision/{name_of(site.volume('vision'))}"
    assert site.vm.run('cat "$1" && stat -c %u "$1"', f"{folder}/notes") == "vision\n1000"
    mounted = site.run("vision", "grep ' /data ' /proc/mounts")
    assert mounted.startswith(f"{ADDRESS}:{folder} /data nfs4 rw,")
    assert site.vm.run('stat -c %a "$1" "$2"', EXPORT, folder).split() == ["755", "777"]


def test_a_team_sees_only_its_own_files(site):
    assert site.run("vision", READ_ALL_NOTES).split() == ["vision", "end"]
    assert {"speech", "vision"} <= set(site.run("ml-jobs", READ_ALL_NOTES).split())


def test_a_claim_cannot_take_another_teams_volume(site):
    theirs = name_of(site.volume("speech"))
    thief = create_as_owner(site.client, claim_on("vision", "thief", volumeName=theirs))
    eventually(lambda: "already bound to a different claim" in str(site.events(thief)))
    assert dig(site.client.reread(thief), "status", "phase") == "Pending"


def test_a_claim_can_be_a_clone_only_of_the_teams_own(site, real_driver):
    def notes_in_clone(name, **origin):
        source = {"kind": "PersistentVolumeClaim", "name": "nfs-claim", **origin}
        create_as_owner(site.client, claim_on("vision", name, dataSourceRef=source))
        return site.run("vision", READ_ALL_NOTES, site.source("vision", name)).split()

    assert notes_in_clone("own") == ["vision", "end"]
    assert notes_in_clone("theirs", namespace="speech") == ["end"]


def test_a_sub_path_does_not_lead_out_of_the_teams_folder(site):
    # The node is the server, so the second link's target exists for the kubelet.
    links = f"ln -s inner near && ln -s {site.folder('speech')} far"
    assert site.run("vision", f"cd /data && mkdir inner && touch inner/mine && {links}") == ""

    def listed(path):
        return site.run("vision", "ls /data", mount={"subPath": path})

    assert listed("near") == "mine"
    assert "failed to prepare subPath" in listed("far")
    with pytest.raises(ApiError, match=r"must not contain '\.\.'"):
        listed("../../speech")


def test_a_member_may_not_name_another_teams_folder_in_a_pod(site):
    theirs = site.folder("speech")
    over_nfs = {"nfs": {"server": ADDRESS, "path": theirs}}
    attributes = {"server": ADDRESS, "share": theirs}
    for source in (over_nfs, {"csi": {"driver": NFS_DRIVER, "volumeAttributes": attributes}}):
        with pytest.raises(ApiError, match="could show other teams' files"):
            site.run("vision", READ_ALL_NOTES, source)
    with pytest.raises(ApiError, match="violates PodSecurity"):
        site.run("vision", READ_ALL_NOTES, {"hostPath": {"path": theirs}})
    assert site.run("default", READ_ALL_NOTES, over_nfs).split() == ["speech", "end"]


def test_a_data_set_can_be_read_and_not_written(site):
    script = "cat /data/labels; echo; touch /data/new"
    read, refusal = site.run("vision", script, site.source("vision", "images")).splitlines()
    assert (read, refusal) == ("cat", "touch: /data/new: Read-only file system")
    assert site.vm.run('ls "$1"', IMAGES) == "labels"

    # Without mlrack's mount option the same pod writes, although the volume says `readOnly`.
    unguarded = site.claim_copy_of(site.volume("vision", "images"), "default", mountOptions=None)
    assert site.run("default", script, site.source("default", unguarded)) == "cat"
    site.vm.run('rm "$1/new"', IMAGES)


def test_a_pods_fs_group_changes_no_file(site, real_driver):
    def groups_and_modes():
        return site.vm.run("find \"$1\" -printf '%p %G %m\\n'", EXPORT)

    def group_of_notes_in_pod():
        return site.run("vision", "stat -c %g /data/notes", fsGroup=100)

    before = groups_and_modes()
    assert group_of_notes_in_pod() == "0"
    assert "100" in site.run("ml-jobs", "id -G", fsGroup=100).split()
    assert groups_and_modes() == before

    # With the policy that the driver is shipped with, the same pod does change the group.
    driver = object_stub("storage.k8s.io/v1", "CSIDriver", NFS_DRIVER)
    site.client.patch(driver, {"spec": {"fsGroupPolicy": "File"}}, manager="kubectl-patch")
    try:
        eventually(lambda: group_of_notes_in_pod() == "100", PATIENCE)
        assert groups_and_modes() != before
    finally:
        site.vm.converge()
    assert site.client.reread(driver)["spec"]["fsGroupPolicy"] == "None"


def test_a_second_deploy_writes_nothing(site):
    before = mlrack_writes(site.vm.sandbox)
    assert site.vm.converge() == []
    assert mlrack_writes(site.vm.sandbox) == before


@pytest.fixture
def only_version_3(site):
    """With no rpc.statd on the node, such a server cannot be mounted without `nolock`."""
    site.vm.write("/etc/nfs.conf.d/old.conf", "[nfsd]\nvers4=n\nvers4.0=n\nvers4.1=n\nvers4.2=n\n")
    assert "+4" not in site.vm.run("systemctl restart nfs-server && cat /proc/fs/nfsd/versions")
    assert "status" not in site.vm.run("systemctl stop rpc-statd && rpcinfo -p")
    yield
    site.vm.run("rm /etc/nfs.conf.d/old.conf && systemctl restart nfs-server")


def test_a_purge_erases_the_teams_folder_and_nothing_else(site, real_driver, only_version_3):
    def paths():
        return set(site.vm.run('find "$1"', EXPORT).splitlines())

    site.client.patch(site.volume("robots"), {"spec": {"mountOptions": ["nfsvers=3", "nolock"]}})
    before, folder = paths(), site.folder("robots")
    done = site.vm.mlrack("team", "purge", site.vm.inventory, "robots", "--in-use", "-y")
    assert done.returncode == 0, done.output
    assert before - paths() == {f"{EXPORT}/volumes/robots", folder, f"{folder}/notes"}
