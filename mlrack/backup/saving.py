"""Makes a backup."""

import time
from datetime import UTC, datetime
from pathlib import Path

from rich.filesize import decimal

from mlrack import __version__
from mlrack.backup import artifacts, pipelines
from mlrack.backup.database import Database
from mlrack.backup.layout import (
    ARTIFACTS,
    CLUSTER,
    DATABASE,
    Backup,
    ClusterState,
    Draft,
    Manifest,
    SavedComponent,
    SavedSecret,
)
from mlrack.backup.pipelines import MYSQL, Store
from mlrack.backup.progress import progress
from mlrack.errors import MlrackError, explained
from mlrack.kube.names import COMPONENT, CREATE_ONLY, KEEP
from mlrack.kube.objects import Obj, Ref, annotations, labels
from mlrack.site import Site

NOT_IN_IT = (
    "Users' own claims are not in a backup. For those, use your storage's snapshots, or Velero: "
    "see docs/backup.md."
)


def save(site: Site, folder: Path) -> Backup:
    """Call it under the lock."""
    site.cluster.expire()
    pipelines.refuse_while_restoring(site)
    stores = pipelines.stores(site)
    if stores and not site.enabled(pipelines.NAME) and not any(s.live(site) for s in stores):
        site.warn("Pipelines is switched off, so the data on its claims is not in this backup.")
        stores = []
    for store in stores:
        store.require_running(site)
    remedy = "Free some space there, or name another folder. No backup was made."
    with explained(f"Cannot write to {folder}", remedy):
        while (folder / (manifest := _manifest(site, stores)).name).exists():
            time.sleep(0.2)  # Names differ by the second.
        with Draft(folder, manifest.cluster) as draft:
            if draft.path.stat().st_mode & 0o077:
                site.warn(
                    f"{folder} keeps no file modes, so others may read the credentials in it."
                )
            with draft.write(CLUSTER) as file:
                file.write(_cluster_state(site, stores).model_dump_json(indent=1).encode())
            # The database first, so that every artifact which a row names is copied too.
            for store in stores:
                _dump(site, store, draft)
            with progress(site, "Writing checksums", sum(draft.sizes().values())) as advance:
                made = draft.finish(manifest, advance)
    data = f"the data of Pipelines {manifest.pipelines}".rstrip() if stores else "no Pipelines data"
    site.progress(
        f"{made.path} ({decimal(made.size)}) holds the credentials, the record and {data}."
    )
    site.progress(NOT_IN_IT)
    return made


def _manifest(site: Site, stores: list[Store]) -> Manifest:
    return Manifest(
        mlrack=__version__,
        created=datetime.now(UTC).replace(microsecond=0),
        cluster=pipelines.cluster_id(site),
        pipelines=pipelines.data_version(site) if stores else "",
    )


def _dump(site: Site, store: Store, draft: Draft) -> None:
    if (keys := store.keys(site)) is None:
        raise MlrackError(
            f"{store.secret} is missing, so the data on {store.claim} cannot be read.",
            "Put it back from an earlier backup, with `mlrack restore --credentials-only`.",
        )
    if store is MYSQL:
        with draft.write(DATABASE) as file:
            Database(site, keys).dump(file)
    else:
        with artifacts.connect(site, store, keys) as bucket, draft.write(ARTIFACTS) as file:
            bucket.dump(file)


def _cluster_state(site: Site, stores: list[Store]) -> ClusterState:
    ours = site.live.list("v1", "Secret", labels=COMPONENT)
    kept = [each for each in ours if {KEEP, CREATE_ONLY} & annotations(each).keys()]
    # Those of a Pipelines that is not adopted yet have none of our marks.
    kept += filter(None, (site.cluster.read(store.secret) for store in stores))
    return ClusterState(
        secrets=list({Ref.of(each): _saved(each) for each in kept}.values()),
        components={
            name: SavedComponent(version=entry.version, objects=[*entry.objects])
            for name, entry in site.record.components.items()
        },
        notes=site.record.notes,
    )


def _saved(secret: Obj) -> SavedSecret:
    ref, marks = Ref.of(secret), annotations(secret)
    metadata = {
        "name": ref.name,
        "namespace": ref.namespace,
        "labels": labels(secret),
        "annotations": {key: value for key, value in marks.items() if key.startswith("mlrack/")},
    }
    return SavedSecret(metadata=metadata, type=secret["type"], data=secret.get("data", {}))
