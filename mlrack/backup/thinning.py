"""Delete old backups from `backup_folder`. docs/backup.md gives the retention rule."""

import shutil
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from pathlib import Path

from mlrack.backup.applications import APPLICATIONS
from mlrack.backup.layout import (
    ETCD,
    GITIGNORE,
    MANIFEST,
    SUMS,
    Backup,
    partial_backup_path,
    paths_named_like_backups,
)
from mlrack.backup.losses import last_backups_before_loss
from mlrack.errors import MlrackError, explain_os_errors
from mlrack.progress import show_progress
from mlrack.site import Site

_WEEKS = 4


def backups_of_cluster(folder: Path, cluster: str) -> Iterator[Backup]:
    """Yield the cluster's backups in the folder, newest first.

    Backups that are truncated, renamed, symbolic links or of a newer format are skipped.
    """
    for path in paths_named_like_backups(folder) if folder.is_dir() else ():
        with suppress(MlrackError):
            manifest = (backup := Backup.open(path)).manifest
            if (manifest.cluster, manifest.name) == (cluster, path.name) and not path.is_symlink():
                yield backup


def delete_expired_backups(site: Site, new_backup: Backup) -> None:
    """Delete the backups beside the new one, `new_backup`, that the retention rule does not keep.

    A failed deletion is only a warning, since the new backup is still good.
    """
    backups = list(backups_of_cluster(new_backup.path.parent, new_backup.manifest.cluster))

    def newest_by(key: Callable[[Backup], Hashable]) -> list[Backup]:
        newest: dict[Hashable, Backup] = {}
        for backup in backups:
            newest.setdefault(key(backup), backup)
        return list(newest.values())

    data_files = (name for each in APPLICATIONS for name in each.files)
    staying = (
        new_backup,  # The clock may have gone back.
        *backups[: site.settings.backup_keep],
        *newest_by(lambda each: each.manifest.created.isocalendar()[:2])[:_WEEKS],
        # The newest backup of each Pipelines version is the only way back from an upgrade.
        *newest_by(lambda each: each.manifest.pipelines),
        # The newest backup with etcd stays, since one that is made without SSH lacks it.
        *[each for each in backups if each.has_file(ETCD)][:1],
        *last_backups_before_loss(backups, new_backup, data_files).values(),
    )
    paths = {each.path for each in staying}
    for old in (each for each in backups if each.path not in paths):
        try:
            _delete_old_backup(site, old)
        except MlrackError as error:
            site.warn(f"{error.cause} It is left alone.")


def _delete_old_backup(site: Site, old: Backup) -> None:
    with explain_os_errors(f"Cannot delete {old.path}", ""):
        found = {file.name for file in old.path.iterdir()} - {GITIGNORE}
        if found != {MANIFEST, SUMS, *old.manifest.files}:
            raise MlrackError(f"{old.path} holds files that mlrack did not write.")
        with show_progress(site, f"Checking {old.path.name}", old.size) as advance:
            old.verify(advance)
        # Hide the backup first, so that a killed run leaves no partial one under a valid name.
        shutil.rmtree(old.path.rename(partial_backup_path(old.path.parent, old.manifest.cluster)))
    site.progress(f"Deleted the old backup {old.path}.")
