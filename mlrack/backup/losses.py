"""Notice that a database or an object store has lost its data between two backups.

After a loss, the timers go on backing up the emptied store. Such a backup must neither displace the
last full one, nor be restored in its place.
"""

from collections.abc import Iterable, Sequence

from mlrack.backup.layout import Backup


def last_backups_before_loss(
    backups: Sequence[Backup], latest: Backup, file_names: Iterable[str]
) -> dict[str, Backup]:
    """Return, by file name, the newest backup that has over twice as much data in it as `latest`.

    `backups` must be sorted newest first.
    """
    return {
        name: old
        for name in file_names
        for old in reversed(backups)
        if _data_size(old, name) > 2 * _data_size(latest, name)
    }


def _data_size(backup: Backup, file_name: str) -> int:
    manifest = backup.manifest
    return 0 if file_name in manifest.without_data else manifest.files.get(file_name, 0)
