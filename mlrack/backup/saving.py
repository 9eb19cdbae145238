"""Make a backup."""

import time
from datetime import UTC, datetime
from pathlib import Path

from rich.filesize import decimal

from mlrack import __version__
from mlrack.backup import artifacts, pipelines, resources
from mlrack.backup.applications import APPLICATIONS, BackedUpApplication
from mlrack.backup.control_plane import save_control_plane
from mlrack.backup.database import MysqlSession
from mlrack.backup.last_folder import remember_backup_folder
from mlrack.backup.layout import (
    CLUSTER,
    Backup,
    BackupManifest,
    BackupWriter,
    SavedComponent,
    SavedSecret,
    SavedSecretsAndInstallRecord,
)
from mlrack.backup.preconditions import databases_and_stores_to_back_up
from mlrack.backup.stores import DatabaseOrObjectStore, SecretData
from mlrack.backup.thinning import delete_expired_backups
from mlrack.errors import MlrackError, explain_os_errors
from mlrack.kube.names import COMPONENT, CREATE_ONLY, KEEP
from mlrack.kube.objects import Obj, Ref, annotations, labels
from mlrack.progress import show_progress
from mlrack.site import Site

NOT_IN_IT = (
    "Users' own claims are not in a backup. For those, use your storage's snapshots, or Velero: "
    "see docs/backup.md."
)


def write_backup(site: Site, folder: Path) -> Backup:
    """Write a new backup into the folder, and return it. The cluster's lock must be held."""
    site.cluster.expire_cached_reads()
    stores = databases_and_stores_to_back_up(site)
    remedy = "Free some space there, or name another folder. No backup was made."
    with explain_os_errors(f"Cannot write to {folder}", remedy):
        while (folder / (manifest := _new_backup_manifest(site, stores)).name).exists():
            time.sleep(0.2)  # A backup's name has a resolution of one second.
        with BackupWriter(folder, manifest.cluster) as draft:
            if draft.path.stat().st_mode & 0o077:
                site.warn(
                    f"{folder} keeps no file modes, so others may read the credentials in it."
                )
            with draft.write(CLUSTER) as file:
                file.write(
                    _secrets_and_record_to_save(site, stores).model_dump_json(indent=1).encode()
                )
            saved = [
                each.title for each in APPLICATIONS if _dump_application(site, each, stores, draft)
            ]
            has_etcd = save_control_plane(site, draft)
            with show_progress(
                site, "Writing checksums", sum(draft.file_sizes().values())
            ) as advance:
                made = draft.finish_backup(manifest, advance)
    remember_backup_folder(site, folder)
    data = f"the data of {', '.join(saved)}, " if saved else ""
    etcd = "a snapshot of etcd, the cluster's keys, " if has_etcd else ""
    site.progress(
        f"{made.path} ({decimal(made.size)}) holds {data}{etcd}the credentials and mlrack's "
        "record of what it has installed."
    )
    if not has_etcd:
        site.progress("It has no snapshot of etcd, so it cannot bring back a lost control plane.")
    site.progress(NOT_IN_IT)
    return made


def _new_backup_manifest(site: Site, stores: list[DatabaseOrObjectStore]) -> BackupManifest:
    has_pipelines = any(store.component == pipelines.NAME for store in stores)
    return BackupManifest(
        mlrack=__version__,
        created=datetime.now(UTC).replace(microsecond=0),
        cluster=pipelines.cluster_id(site),
        pipelines=pipelines.version_that_wrote_data(site) if has_pipelines else "",
    )


def _dump_application(
    site: Site,
    application: BackedUpApplication,
    reachable_stores: list[DatabaseOrObjectStore],
    writer: BackupWriter,
) -> bool:
    """Write one component's data into the backup, and return whether it had any."""
    stores = [store for store in reachable_stores if store.component == application.component]
    # Log in to the database first, so that its snapshot directly follows the listing of the custom
    # resources.
    databases = [
        (s, MysqlSession(site, s, _require_store_credentials(site, s)))
        for s in stores
        if s.is_database
    ]
    is_ours = stores or (not application.files and application.component in site.record.components)
    objects = resources.users_custom_resources(site, application) if is_ours else []
    # The database comes before the artifacts, so that every artifact which a row names is copied.
    for store, database in databases:
        with writer.write(name := application.backup_file_name(store)) as file:
            database.dump(file)
        if not database.tables_with_user_data():
            writer.files_without_data.append(name)
    for store in (store for store in stores if not store.is_database):
        with (
            artifacts.connect_to_object_store(
                site, store, _require_store_credentials(site, store)
            ) as buckets,
            writer.write(name := application.backup_file_name(store)) as file,
        ):
            if not buckets.dump_to_tar(file):
                writer.files_without_data.append(name)
    if stores or objects:
        with writer.write(application.resources) as file:
            resources.dump_custom_resources(objects, file)
    return bool(stores or objects)


def _require_store_credentials(site: Site, store: DatabaseOrObjectStore) -> list[SecretData]:
    if not (logins := store.credentials_to_try(site)):
        raise MlrackError(
            f"{store.secret} is missing, so the data on {store.claim} cannot be read.",
            "Put it back from an earlier backup, with `mlrack restore --credentials-only`.",
        )
    return logins


def _secrets_and_record_to_save(
    site: Site, stores: list[DatabaseOrObjectStore]
) -> SavedSecretsAndInstallRecord:
    ours = site.live.list("v1", "Secret", labels=COMPONENT)
    kept = [each for each in ours if {KEEP, CREATE_ONLY} & annotations(each).keys()]
    # The Secrets of a component that is not adopted yet have no mlrack label or annotation.
    kept += filter(None, (site.cluster.read(store.secret) for store in stores))
    return SavedSecretsAndInstallRecord(
        secrets=list({Ref.of(each): _as_saved_secret(each) for each in kept}.values()),
        components={
            name: SavedComponent(version=entry.version, objects=[*entry.objects])
            for name, entry in site.record.components.items()
        },
        notes=site.record.notes,
    )


def _as_saved_secret(secret: Obj) -> SavedSecret:
    ref, marks = Ref.of(secret), annotations(secret)
    metadata = {
        "name": ref.name,
        "namespace": ref.namespace,
        "labels": labels(secret),
        "annotations": {key: value for key, value in marks.items() if key.startswith("mlrack/")},
    }
    return SavedSecret(metadata=metadata, type=secret["type"], data=secret.get("data", {}))


def make_backup_and_delete_expired(site: Site) -> Path | None:
    """Make a backup in `backup_folder`, delete the expired ones there, and return the new path.

    Return None if `backup_folder` is not set. The caller must hold the cluster's lock.
    """
    if not (folder := site.settings.backup_folder):
        return None
    made = write_backup(site, folder)
    delete_expired_backups(site, made)
    return made.path
