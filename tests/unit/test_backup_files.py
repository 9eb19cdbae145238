"""Backups on disk: which open, which are refused, and which are thinned out."""

import json
import os
import random
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from mlrack.backup.applications import APPLICATIONS
from mlrack.backup.artifacts import object_sizes_in_tar
from mlrack.backup.layout import (
    CLUSTER,
    ETCD,
    Backup,
    BackupManifest,
    BackupWriter,
    open_newest_backup,
)
from mlrack.backup.preconditions import require_writable_backup_folder
from mlrack.backup.restoring import choose_backup
from mlrack.backup.saving import make_backup_and_delete_expired
from mlrack.backup.thinning import delete_expired_backups
from mlrack.errors import MlrackError
from mlrack.settings import load_settings
from mlrack.site import Site
from tests.support.backups import FORMAT_1, write_format_1


def checked(path):
    found = open_newest_backup(path)
    found.verify(lambda count: None)
    return found


def on_day(folder, day, **more):
    """Day 0 is a Monday."""
    created = datetime(2026, 3, 2, tzinfo=UTC) + timedelta(days=day)
    return write_format_1(folder, created.isoformat(), **more)


def thinned(made, **data):
    site = Site(load_settings(data))
    delete_expired_backups(site, Backup.open(made))
    return set(made.parent.iterdir()), site.warnings


def test_format_1_opens(tmp_path):
    found = checked(write_format_1(tmp_path))
    assert found.manifest.pipelines == "2.15.0"
    assert found.secrets_and_install_record().model_dump(mode="json") == FORMAT_1["cluster"]
    with found.read("artifacts.tar") as file:
        assert object_sizes_in_tar(file) == {("mlpipeline", "runs/1 +.txt"): 13}


def test_a_newer_format_is_refused_whatever_else_it_holds(tmp_path):
    (tmp_path / "backup.json").write_text(json.dumps({"format": 4, "files": "elsewhere"}))
    with pytest.raises(MlrackError, match="has format 4: a newer mlrack wrote it"):
        open_newest_backup(tmp_path)


def written(folder, *names, day=1, content=b"a password", without_data=()):
    created = datetime(2026, 3, 2, tzinfo=UTC) + timedelta(days=day)
    manifest = BackupManifest(
        mlrack="1", created=created, cluster="0123abcd-uid", pipelines="2.15.0"
    )
    with BackupWriter(folder, manifest.cluster) as draft:
        draft.files_without_data += without_data
        for name in (CLUSTER, *names):
            with draft.write(name) as file:
                file.write(content)
        return draft.finish_backup(manifest, lambda count: None).path


def test_a_new_backup_has_a_format_that_the_first_release_refuses(tmp_path):
    assert json.loads((written(tmp_path) / "backup.json").read_text())["format"] > 1


@pytest.mark.parametrize("folder", [".", "backups", "group_data/deep/down"])
def test_git_stages_no_backup_and_still_the_files_beside_it(tmp_path, folder):
    def git(*words):
        return subprocess.run(["git", "-C", tmp_path, *words], check=True, capture_output=True)

    git("init")
    (place := tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (place / "own.py").touch()
    older = on_day(place, 0)
    written(place)
    with BackupWriter(place, "0123abcd-uid") as unfinished, unfinished.write(CLUSTER):
        git("add", "-A")
    assert git("ls-files").stdout.decode().split() == [str(Path(folder, "own.py"))]
    assert checked(older).path == older


def test_the_last_backup_with_katib_stays(tmp_path):
    _, last = (written(tmp_path, "katib.sql.gz", day=day) for day in (0, 1))
    *_, made = (written(tmp_path, day=day) for day in (2, 3))
    assert thinned(made, backup_keep=1) == ({last, made}, [])


def test_any_damage_is_found(tmp_path):
    chance, path = random.Random(13), write_format_1(tmp_path)
    for file in sorted(path.iterdir()):
        whole = file.read_bytes()
        for at in (0, len(whole) - 1, *chance.sample(range(len(whole)), 40)):
            flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
            for damaged in (whole[:at], flipped):
                file.write_bytes(damaged)
                with pytest.raises(MlrackError, match=r"is not a whole backup|has format"):
                    checked(path)
        file.unlink()
        with pytest.raises(MlrackError, match=f"{file.name} is missing"):
            checked(path)
        file.write_bytes(whole)
    assert checked(path).path == path


@pytest.mark.parametrize("text", ["[]", "[" * 100_000, " " * (17 << 20)], ids=len)
def test_a_manifest_that_is_none_is_refused(tmp_path, text):
    (tmp_path / "backup.json").write_text(text)
    with pytest.raises(MlrackError, match="is not a whole backup"):
        open_newest_backup(tmp_path)


def test_a_folder_stands_for_its_newest_backup_only(tmp_path):
    with pytest.raises(MlrackError, match="There is no backup in"):
        open_newest_backup(tmp_path)
    newest, _ = on_day(tmp_path, 1), on_day(tmp_path, 0)
    assert open_newest_backup(tmp_path).path == newest
    os.truncate(newest / "database.sql.gz", 3)
    with pytest.raises(MlrackError, match=r"database\.sql\.gz has 3 bytes"):
        open_newest_backup(tmp_path)
    on_day(tmp_path, 2, cluster="ffffffff")
    with pytest.raises(MlrackError, match="several clusters"):
        open_newest_backup(tmp_path)


def test_the_newest_stay_with_one_a_week_and_the_last_of_each_version(tmp_path):
    days = [on_day(tmp_path, d, version="2.15.0" if d < 3 else "2.17.0") for d in range(45)]
    left, warnings = thinned(days[-1])
    assert left == {days[day] for day in (2, 27, 34, *range(38, 45))}
    assert warnings == []


def test_the_last_backup_with_etcd_stays(tmp_path):
    _, last = (written(tmp_path, ETCD, day=day) for day in (0, 1))
    _, made = (written(tmp_path, day=day) for day in (2, 3))
    assert thinned(made, backup_keep=1)[0] == {last, made}


@pytest.mark.parametrize("name", [name for each in APPLICATIONS for name in each.files])
def test_the_last_backup_before_a_loss_stays_until_the_data_is_back(tmp_path, name):
    written(tmp_path, name, day=0, content=b"row" * 200)
    full = written(tmp_path, name, day=1, content=b"row" * 100)
    for day in range(2, 60, 3):
        left, _ = thinned(written(tmp_path, name, day=day, content=b"row"), backup_keep=1)
        assert full in left and len(left) <= 5

    restored = written(tmp_path, name, day=60, content=b"row" * 100)
    assert full not in thinned(restored, backup_keep=1)[0]


DATA_FILES = ("database.sql.gz", "artifacts.tar")


def chosen(place, with_data=True, **data):
    return choose_backup(Site(load_settings(data)), place, with_data=with_data).path


@pytest.mark.parametrize(
    ("names", "after_loss"),
    [
        (DATA_FILES, {"content": b"row"}),
        (DATA_FILES, {"without_data": ["database.sql.gz"]}),
        (["artifacts.tar"], {}),
    ],
    ids=["far smaller", "as large and without data", "missing"],
)
def test_after_a_loss_a_restore_names_the_choices(tmp_path, names, after_loss):
    older, full = (written(tmp_path, *DATA_FILES, day=day) for day in (0, 1))
    assert chosen(tmp_path) == full
    *_, emptied = (written(tmp_path, *names, day=day, **after_loss) for day in (2, 3))
    with pytest.raises(MlrackError, match="after a loss") as raised:
        chosen(tmp_path)
    assert f"{emptied}  (the newest)\n  {full}  (the last with" in raised.value.remedy
    assert older.name not in raised.value.remedy

    assert chosen(full) == full and chosen(emptied) == emptied
    assert chosen(tmp_path, with_data=False) == emptied
    assert chosen(tmp_path, pipelines_enabled=False) == emptied
    assert chosen(tmp_path, only="kubeflow_notebooks") == emptied
    assert thinned(emptied, backup_keep=1)[0] == {full, emptied}


def test_the_new_backup_stays_though_the_clock_went_back(tmp_path):
    made, _, newest = (on_day(tmp_path, day) for day in range(3))
    assert thinned(made, backup_keep=1)[0] == {made, newest}


def test_only_whole_backups_of_this_cluster_are_deleted_or_counted(tmp_path):
    folder = tmp_path / "backups"
    folder.mkdir()
    doomed, damaged, added_to, renamed, kept, cut_off, made = (
        on_day(folder, hour / 24) for hour in range(7)
    )
    (damaged / "cluster.json").write_bytes((damaged / "cluster.json").read_bytes()[::-1])
    (added_to / "notes.txt").touch()
    renamed.rename(folder / "before the move")
    os.truncate(cut_off / "artifacts.tar", 9)
    on_day(folder, -1, cluster="0123abcd-another")
    linked = on_day(tmp_path, 0.01)
    (folder / linked.name).symlink_to(linked)
    shutil.copytree(kept, folder / "mlrack-20260302T000001Z-0123abcd")
    before = set(folder.iterdir())

    left, warnings = thinned(made, backup_keep=2)

    assert left == before - {doomed}
    assert len(warnings) == 2 and "did not write" in warnings[0] and "checksum" in warnings[1]


def test_the_folder_is_checked_without_a_trace(tmp_path):
    require_writable_backup_folder(load_settings({}))
    require_writable_backup_folder(load_settings({"backup_folder": tmp_path / "not" / "yet"}))
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("unmounted")
    for name in ("file", "file/below", "link/below"):
        with pytest.raises(MlrackError, match=r"Cannot write to .* \(backup_folder\)"):
            require_writable_backup_folder(load_settings({"backup_folder": tmp_path / name}))


def test_without_a_folder_none_is_made():
    assert make_backup_and_delete_expired(Site(load_settings({}))) is None
    with pytest.raises(MlrackError, match="backup_folder"):
        load_settings({"backup_folder": ""})
