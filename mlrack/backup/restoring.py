"""Restore a backup. Every check that can refuse the restore runs before the first write."""

from contextlib import ExitStack
from pathlib import Path

from mlrack.backup import pipelines
from mlrack.backup.applications import APPLICATIONS, BackedUpApplication
from mlrack.backup.layout import Backup, SavedSecretsAndInstallRecord, open_newest_backup
from mlrack.backup.losses import last_backups_before_loss
from mlrack.backup.target import ApplicationRestore
from mlrack.backup.thinning import backups_of_cluster
from mlrack.errors import MlrackError, short_list
from mlrack.kube.objects import Ref, object_stub
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.kube.parallel import parallel_map
from mlrack.kube.record import InstallRecord
from mlrack.progress import show_progress
from mlrack.site import Site


def choose_backup(site: Site, place: Path, *, with_data: bool) -> Backup:
    """Open the backup at `place`, or the newest in that folder unless it seems to follow a loss."""
    newest = open_newest_backup(place)
    if newest.path == place or not with_data:
        return newest
    only = site.settings.only
    file_names = (
        name
        for application in APPLICATIONS
        for name, store in application.files.items()
        if store.is_enabled(site) and (not only or application.component in only)
    )
    backups = list(backups_of_cluster(place, newest.manifest.cluster))
    if not (fuller := last_backups_before_loss(backups, newest, file_names)):
        return newest
    choices = [f"{newest.path}  (the newest)"]
    for path in sorted({each.path for each in fuller.values()}, reverse=True):
        names = ", ".join(name for name, each in fuller.items() if each.path == path)
        choices.append(f"{path}  (the last with far more data in {names})")
    raise MlrackError(
        "The newest backup seems to be from after a loss of data, so nothing was restored.",
        "\n  ".join(["Run the command again with the backup that you mean:", *choices]),
    )


def restore(site: Site, backup: Backup, *, overwrite: bool, with_data: bool) -> None:
    with show_progress(site, f"Checking {backup.path}", backup.size) as advance:
        backup.verify(advance)
    state = backup.secrets_and_install_record()
    site.before_write()
    with ExitStack() as connections:
        chosen = _applications_to_restore(site, backup) if with_data else []
        targets = [ApplicationRestore(site, backup, application) for application in chosen]
        for target in targets:
            target.prepare(state, connections, overwrite=overwrite)
        _restore_secrets_and_record(site, backup, state)
        # Applications are restored one at a time, since teams' pods cannot start while Katib's
        # webhook is down.
        refused = [refusal for target in targets for refusal in target.restore()]
    # The notes stay until all applications are restored, since they tell a second attempt which
    # data the first attempt loaded.
    for application in chosen:
        site.set_persistent_note(pipelines.unfinished_restore_note_key(application.component), None)
    site.save_record(site.record)
    if refused:
        raise MlrackError(
            "Everything else is restored, but the API server has refused these: "
            f"{short_list(refused)}.",
            "Fix the cause of the refusal, then restore again with --overwrite.",
        )


def _applications_to_restore(site: Site, backup: Backup) -> list[BackedUpApplication]:
    """Return the components with data in the backup, except those the `only` setting leaves out."""
    chosen = []
    for application in APPLICATIONS:
        if not any(map(backup.has_file, (*application.files, application.resources))):
            continue
        if site.settings.only and application.component not in site.settings.only:
            site.warn(
                f"The data of {application.title} is not restored, since the setting `only` does "
                "not name it."
            )
        else:
            chosen.append(application)
    return chosen


def _restore_secrets_and_record(
    site: Site, backup: Backup, saved_state: SavedSecretsAndInstallRecord
) -> None:
    """Add the backup's Secrets and its list of installed objects, where the cluster lacks them."""
    client = site.cluster
    for saved in saved_state.secrets:
        secret = {"apiVersion": "v1", "kind": "Secret", **saved.model_dump()}
        ref = Ref.of(secret)
        if not (live := client.read(ref)):
            if not client.get("v1", "Namespace", ref.namespace):
                client.apply(object_stub("v1", "Namespace", ref.namespace))
            client.apply(secret)
            site.progress(f"Restored {ref}.")
        elif live.get("data", {}) != saved.data:
            site.progress(
                f"{ref} differs from the backup's. It stays, since the data on the volume needs "
                "its keys."
            )
    if (restored := _record_merged_with_backup(site, backup, saved_state)) != site.record:
        site.save_record(restored)
        site.progress("Restored the record.")


def _record_merged_with_backup(
    site: Site, backup: Backup, saved_state: SavedSecretsAndInstallRecord
) -> InstallRecord:
    """Return mlrack's record of installed objects, plus the backup's entries that still exist.

    A record that was rebuilt from live objects has no versions or notes, so the backup's record
    takes precedence over it.
    """
    restored = record = site.record
    if record.recovered or record == InstallRecord():
        is_same_cluster = backup.manifest.cluster == pipelines.cluster_id(site)
        restored = InstallRecord(notes=dict(saved_state.notes if is_same_cluster else record.notes))
    for name, component in saved_state.components.items():
        entry = restored.components.get(name)
        listed = set(entry.objects if entry else ())
        refs = [ref for ref in map(Ref._make, component.objects) if ref not in listed]
        found = zip(refs, parallel_map(site.cluster.read, refs), strict=True)
        if ours := [ref for ref, obj in found if obj and is_managed_by_mlrack(obj)]:
            restored = restored.with_objects(name, (entry or component).version, ours)
    listed = restored.refs()
    for name, entry in record.components.items():
        if since_backup := [ref for ref in entry.objects if ref not in listed]:
            version = restored.components.get(name, entry).version
            restored = restored.with_objects(name, version, since_backup)
    return restored
