"""Backup and restore with real MySQL and SeaweedFS.

The tests share one Pipelines, in this order, and each leaves it holding the same data.
"""

import io
import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from minio.versioningconfig import VersioningConfig

from mlrack.backup.artifacts import object_sizes_in_tar
from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import Ref, dig, is_condition_true, object_stub, of_kind
from mlrack.kube.record import RECORD, read_record, write_record
from tests.support.backups import FORMAT_1, write_format_1
from tests.support.clusters import eventually
from tests.support.data_stores import INVENTORY, NAMESPACE, DataStores
from tests.support.deploying import ROOT, STANDINS, finish
from tests.support.pipelines_data import OBJECTS, SCHEDULE, assert_whole, fill

SECRETS = ("mysql-secret", "mlpipeline-minio-artifact")


@pytest.fixture(scope="module")
def stores(node, tmp_path_factory):
    stores = DataStores(node, tmp_path_factory.mktemp("stores"))
    try:
        stores.install()
        fill(stores)
        yield stores
    finally:
        stores.remove()


@pytest.fixture(scope="module")
def made(stores):
    with socket.socket() as deaf, pytest.MonkeyPatch.context() as patch:
        deaf.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY", "AWS_ENDPOINT_URL"):
            patch.setitem(stores.environment, name, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setitem(stores.environment, name, "unrelated")
        done = succeeds(stores.mlrack("backup", stores.folder / "backups"))
    done.path = Path(done.stdout.strip())
    done.secrets = [stores.secret(name) for name in SECRETS]
    return done


def succeeds(done):
    assert done.returncode == 0, done.output
    return done


def refused(stores, run):
    """The output of a command that fails, and writes nothing but its lock."""
    start = stores.node.audit_log.stat().st_size
    done = run()
    assert done.returncode == 1, done.output
    events = map(json.loads, stores.node.audit_log.read_bytes()[start:].split(b"\n")[:-1])
    writes = [
        event["requestURI"]
        for event in events
        if event.get("userAgent", "").startswith("mlrack/")
        and event["verb"] in ("create", "update", "patch", "delete")
        and not re.search("/leases|mlrack-history|dryRun|reviews", event["requestURI"])
    ]
    assert writes == []
    return " ".join(done.output.split())


def test_a_backup_is_private_and_says_what_it_lacks(stores, made):
    assert made.path.stat().st_mode & 0o777 == 0o700
    assert {file.stat().st_mode & 0o777 for file in made.path.iterdir()} == {0o600}
    assert "Saving 17 artifacts: 11.5 MB" in made.stderr
    assert "Users' own claims are not in a backup" in made.stderr
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=made.path, check=True)
    seen = made.output + stores.node.audit_log.read_text()
    assert made.secrets[0]["password"] not in seen and made.secrets[1]["secretkey"] not in seen


def test_a_backup_has_every_object_of_many_with_empty_folders_between(stores, tmp_path):
    """SeaweedFS's recursive listing gives 996 of these 1,046."""
    runs = [f"v2/b/run-{number:02}/output" for number in range(60)]
    keys = [*(f"v2/a/{number:04}" for number in range(995)), *runs, "v2/c/run/output"]
    with stores.s3() as s3:
        s3.make_bucket("many")
        s3.make_bucket("versioned")
        s3.set_bucket_versioning("versioned", VersioningConfig("Enabled"))
        for key in keys:
            s3.put_object("many", key, io.BytesIO(), 0)
        for key in runs[:10]:
            s3.remove_object("many", key)
        for key, content in (("kept", b"old"), ("kept", b"newest"), ("deleted", b"old")):
            s3.put_object("versioned", key, io.BytesIO(content), len(content))
        s3.remove_object("versioned", "deleted")
    start = stores.node.audit_log.stat().st_size
    try:
        done = succeeds(stores.mlrack("backup", tmp_path))
    finally:
        stores.weed("s3.bucket.delete -name many", "s3.bucket.delete -name versioned")

    assert stores.node.audit_log.read_bytes()[start:].count(b"/portforward") < 20
    with (Path(done.stdout.strip()) / "artifacts.tar").open("rb") as file:
        saved = object_sizes_in_tar(file)
        file.seek(0)
        with tarfile.open(fileobj=file) as tar:
            assert tar.extractfile("versioned/kept").read() == b"newest"
    assert set(keys) - {key for bucket, key in saved if bucket == "many"} == set(runs[:10])
    assert len(saved) == len(OBJECTS) + len(keys) - 10 + 1
    assert "Only the newest version of each object in versioned" in done.stderr


def test_a_cut_off_backup_is_refused(stores, made, tmp_path):
    copy = shutil.copytree(made.path, tmp_path / "copy")
    os.truncate(copy / "artifacts.tar", 5 << 20)
    said = refused(stores, lambda: stores.mlrack("restore", copy, "--overwrite"))
    assert "is not a whole backup: artifacts.tar has 5242880 bytes of" in said

    os.truncate(copy / "artifacts.tar", (made.path / "artifacts.tar").stat().st_size)
    said = refused(stores, lambda: stores.mlrack("restore", copy, "--overwrite"))
    assert "artifacts.tar does not match its checksum" in said


def test_data_is_not_overwritten_unasked(stores, made):
    said = refused(stores, lambda: stores.mlrack("restore", made.path.parent))
    assert "metadb.Artifact, mlpipeline.jobs" in said and "and 14 more" in said
    assert "--overwrite" in said


def test_a_full_disk_stops_the_upgrade_and_leaves_no_backup(stores, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path], check=True)
    try:
        upgrade = {"stack_release": "2026.08", "backup_folder": tmp_path}
        said = refused(stores, lambda: stores.deploy(**upgrade))
        assert "upgrade has not begun" in said and "No space left on device" in said
        assert list(tmp_path.iterdir()) == []
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_an_upgrade_makes_a_backup_first_which_is_the_way_back(stores, tmp_path):
    upgrade = {"stack_release": "2026.08", "backup_folder": tmp_path}
    assert "run a backup" in " ".join(stores.mlrack("plan", **upgrade).output.split())
    assert list(tmp_path.iterdir()) == []
    for _ in range(2):
        succeeds(stores.deploy(**upgrade))
    [before] = tmp_path.iterdir()
    [server] = dig(stores.deployment("ml-pipeline"), "spec", "template", "spec", "containers")
    assert server["image"].endswith(":2.17.0")
    succeeds(stores.mlrack("backup", **upgrade))

    succeeds(stores.mlrack("uninstall", "-y", "--delete-data"))
    stores.install()
    said = refused(stores, lambda: stores.mlrack("restore", tmp_path))
    assert "The backup is of Pipelines 2.17.0, whose database 2.15.0 cannot read" in said
    succeeds(stores.mlrack("restore", before))
    assert_whole(stores)

    # As in a rebuild: only the backup from before the uninstall lets the upgrade go ahead.
    succeeds(stores.mlrack("uninstall", "-y"))
    assert "is out of reach" in refused(stores, lambda: stores.mlrack("backup", tmp_path))
    rest = succeeds(stores.mlrack("backup", tmp_path / "off", pipelines_enabled=False))
    assert "switched off" in rest.output and "holds the credentials and" in rest.output
    elsewhere = {**upgrade, "backup_folder": tmp_path / "empty"}
    shutil.rmtree(stores.folder / "cache" / "backups")
    assert "waits for a backup" in succeeds(stores.deploy(**elsewhere)).output
    assert not stores.deployment("ml-pipeline")
    assert before.name in succeeds(stores.deploy(**upgrade)).output
    stores.release = "2026.08"
    assert_whole(stores)


def test_after_the_loss_of_all_data_a_restore_brings_back_rows_and_objects(stores, made):
    succeeds(stores.mlrack("uninstall", "-y", "--delete-data"))
    bare = Path(succeeds(stores.mlrack("backup", stores.folder / "bare")).stdout.strip())
    assert {file.name for file in bare.glob("[!.]*")} == {
        "backup.json",
        "cluster.json",
        "SHA256SUMS",
    }
    stores.release = "2026.08"
    stores.install()
    assert stores.sql("SHOW DATABASES LIKE 'metadb'") == b""
    secrets = [stores.secret(name) for name in SECRETS]
    assert all(new != old for new, old in zip(secrets, made.secrets, strict=True))
    full = shutil.copytree(made.path, stores.folder / "nightly" / made.path.name)
    emptied = Path(succeeds(stores.mlrack("backup", full.parent)).stdout.strip())
    listed = [json.loads((each / "backup.json").read_text()) for each in (full, emptied)]
    assert [each["without_data"] for each in listed] == [[], ["database.sql.gz", "artifacts.tar"]]
    assert f"{full} (the last" in refused(stores, lambda: stores.mlrack("restore", full.parent))

    succeeds(stores.mlrack("restore", made.path))

    assert_whole(stores)
    assert [stores.secret(name) for name in SECRETS] == secrets
    # The backup's start, and the one after the restore. The last write at its stop came before.
    assert stores.sql("SELECT * FROM mlpipeline.db_statuses").split() == [b"1", b"1"]
    succeeds(stores.mlrack("plan"))


def test_a_killed_restore_holds_off_others_and_is_finished_by_the_next(stores, made):
    def kill_at(words, *options, then=lambda: True):
        killed = stores.start("mlrack", "restore", INVENTORY, made.path, *options)
        next(line for line in killed.stderr if line.startswith(words))
        eventually(then)
        killed.kill()
        killed.communicate()

    stores.sql("DELETE FROM metadb.Artifact; CREATE TABLE metadb.newer (x int)")
    newer = stores.client.create(SCHEDULE | {"metadata": {"name": "newer", "namespace": NAMESPACE}})
    kill_at("Restoring the database", "--overwrite")
    assert stores.deployment("ml-pipeline")["spec"]["replicas"] == 0
    for other in (stores.deploy, lambda: stores.mlrack("backup", made.path.parent)):
        assert f"The restore of {made.path.name} has not ended" in refused(stores, other)

    kill_at("Restoring 17 artifacts")
    kill_at(
        "Starting ml-pipeline", then=lambda: stores.deployment("ml-pipeline")["spec"]["replicas"]
    )
    assert "has loaded all the data" in succeeds(stores.mlrack("restore", made.path)).output

    assert_whole(stores)
    assert stores.sql("SHOW TABLES IN metadb") == b"Artifact\n"
    assert stores.client.reread(newer)["spec"]["enabled"] is False
    assert "restore" not in read_record(stores.client).notes
    succeeds(stores.mlrack("plan"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_backup_is_no_backup_and_the_next_clears_it_away(stores, tmp_path, number):
    killed = stores.start("mlrack", "backup", INVENTORY, tmp_path)
    next(line for line in killed.stderr if line.startswith("Saving the database"))
    killed.send_signal(number)
    assert finish(killed).returncode != 0
    assert len(list(tmp_path.iterdir())) == (number == signal.SIGKILL)
    assert "There is no backup" in refused(stores, lambda: stores.mlrack("restore", tmp_path))

    done = succeeds(stores.mlrack("backup", backup_folder=tmp_path))
    assert list(tmp_path.iterdir()) == [Path(done.stdout.strip())]


def test_lost_credentials_and_a_lost_record_come_back(stores, tmp_path):
    succeeds(stores.mlrack("backup", tmp_path))
    record, secrets = read_record(stores.client), [stores.secret(name) for name in SECRETS]
    stores.client.delete(stores.client.read(RECORD))
    for name in SECRETS:
        stores.client.delete(object_stub("v1", "Secret", name, NAMESPACE))
    assert "--credentials-only" in refused(stores, stores.deploy)

    succeeds(stores.mlrack("restore", tmp_path, "--credentials-only"))

    assert read_record(stores.client) == record
    assert [stores.secret(name) for name in SECRETS] == secrets
    succeeds(stores.mlrack("plan"))


def test_a_restored_record_also_lists_what_came_after_the_backup(stores, tmp_path):
    succeeds(stores.mlrack("backup", tmp_path))
    record = read_record(stores.client)
    later = {
        name: object_stub("v1", "ConfigMap", name, NAMESPACE) for name in ("pipelines", "later")
    }
    for name, obj in later.items():
        obj["metadata"]["labels"] = {COMPONENT: name}
        stores.client.apply(obj)
    stores.client.delete(stores.client.read(RECORD))
    try:
        succeeds(stores.mlrack("restore", tmp_path, "--credentials-only"))

        found = read_record(stores.client)
        assert found.refs() == record.refs() | set(map(Ref.of, later.values()))
        assert found.components["pipelines"].version == record.components["pipelines"].version
        assert found.notes == record.notes
    finally:
        for obj in later.values():
            stores.client.delete(obj)
        write_record(stores.client, record)


def test_a_wrong_password_is_named(stores, tmp_path):
    secret = stores.client.get("v1", "Secret", SECRETS[0], NAMESPACE)
    stores.client.patch(secret, {"stringData": {"password": "another"}})
    try:
        said = refused(stores, lambda: stores.mlrack("backup", tmp_path))
    finally:
        stores.client.patch(secret, {"data": secret["data"]})
    assert "Access denied" in said and "Secret/kubeflow/mysql-secret" in said
    assert list(tmp_path.iterdir()) == []


def test_an_unfinished_run_holds_off_a_restore(stores, made):
    standins = yaml.safe_load_all(Path(STANDINS["pipelines_source"]).read_text())
    [definition] = map(stores.client.apply, of_kind(standins, "CustomResourceDefinition"))
    try:
        eventually(lambda: is_condition_true(stores.client.reread(definition), "Established"))
        stores.client.create(object_stub("argoproj.io/v1alpha1", "Workflow", "training", NAMESPACE))
        said = refused(stores, lambda: stores.mlrack("restore", made.path, "--overwrite"))
    finally:
        stores.client.delete(definition)
    assert "would write meanwhile: training" in said


@pytest.mark.slow
def test_a_terminal_gets_a_bar(stores, tmp_path):
    ours, theirs = pty.openpty()
    command = stores.command("mlrack", "backup", INVENTORY, tmp_path)
    environment = {**stores.environment, "TERM": "xterm"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 9999):
                shown += chunk
    assert process.returncode == 0 and "━" in shown.decode() and b"/11.5 MB" in shown


def test_format_1_is_restored(stores, tmp_path):
    done = succeeds(stores.mlrack("restore", write_format_1(tmp_path), "--overwrite"))
    assert "A backup of format 1 has no schedules" in done.stderr
    assert stores.sql("SELECT * FROM frozen.runs; DROP DATABASE frozen") == b"first\n"
    with stores.s3() as s3:
        assert s3.get_object("mlpipeline", "runs/1 +.txt").read() == FORMAT_1["artifact"]
        s3.remove_object("mlpipeline", "runs/1 +.txt")
    assert_whole(stores)
