"""Work out each namespace's claims on shared storage, and the volumes behind them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlrack.kube.objects import Obj, creation_timestamp, dig, is_deleted, name_of, namespace_of
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.settings.storage import NfsFolder, SharedStorage
from mlrack.settings.team_checks import namespaces_with_shared_claim
from mlrack.settings.teams import SHARED_CLAIM_SIZE
from mlrack.site import Site
from mlrack.tasks.common.edits import ObjectEdit, merge_patch_edit

from .volumes import (
    NFS_DRIVER,
    claim_namespace_and_name,
    csi_driver_name,
    csi_source,
    static_volume_name,
)


@dataclass(frozen=True)
class SharedStorageClaim:
    namespace: str
    name: str
    #: The name of the claim's PersistentVolume, or empty if the StorageClass is to provision one.
    volume: str = ""
    #: The folder that the volume mounts, if mlrack creates the volume itself.
    place: NfsFolder | None = None
    mount_options: list[str] = field(default_factory=list)
    is_dataset: bool = False


def shared_storage_settings(site: Site) -> SharedStorage:
    assert site.settings.shared_storage is not None
    return site.settings.shared_storage


def live_volumes(site: Site) -> list[Obj]:
    return site.live.list("v1", "PersistentVolume")


def live_claims(site: Site) -> dict[tuple[str, str], Obj]:
    """Return all of the cluster's claims, by namespace and name."""

    def index() -> dict[tuple[str, str], Obj]:
        claims = site.live.list("v1", "PersistentVolumeClaim")
        return {(namespace_of(claim), name_of(claim)): claim for claim in claims}

    return site.live.compute_once(("claims by name",), index)


def shared_claims(site: Site) -> Iterator[SharedStorageClaim]:
    """Yield the writable shared-storage claim of each namespace that gets one.

    A bound claim keeps its volume.
    """
    share, reserved = shared_storage_settings(site), defaultdict(list)
    teams = {team.name for team in site.settings.teams}
    for volume in live_volumes(site):
        reserved[claim_namespace_and_name(volume)].append(volume)
    for namespace in namespaces_with_shared_claim(site.settings):
        key, static = (namespace, share.claim_name), static_volume_name(namespace, share.claim_name)
        live = live_claims(site).get(key)
        if bound := [volume for volume in reserved[key] if is_bound_to(volume, live)]:
            volume_name = name_of(bound[0])
        elif namespace in share.whole_export:
            volume_name = static
        else:
            volume_name = _retained_volume_name(site, reserved[key], namespace in teams)
        # A member may have written the claim, so the volume that it names is never taken on trust.
        if live and not bound and live["spec"].get("volumeName") != volume_name:
            volume_name = ""
        place = share.exported_folder if volume_name == static else None
        yield SharedStorageClaim(*key, volume_name, place, share.mount_options)


def is_bound_to(volume: Obj, claim: Obj | None) -> bool:
    return claim is not None and claim["metadata"]["uid"] == dig(volume, "spec", "claimRef", "uid")


def _retained_volume_name(site: Site, reserved_volumes: list[Obj], is_team: bool) -> str:
    """Return the retained volume of a claim that was deleted, so that its files come back."""
    usable = [
        volume
        for volume in reserved_volumes
        if volume["spec"].get("storageClassName") == shared_storage_settings(site).class_name
        and volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
        and not is_deleted(volume)
        and not (is_team and is_from_earlier_namespace(site, volume))
    ]
    return name_of(max(usable, key=creation_timestamp)) if usable else ""


def is_from_earlier_namespace(site: Site, volume: Obj) -> bool:
    """Return whether the volume's claim was in an earlier namespace of the same name.

    An administrator hands such a volume over by clearing the UID in its `claimRef`.
    """
    namespace = site.namespaces.get(claim_namespace_and_name(volume)[0])
    is_older = namespace is None or creation_timestamp(volume) < creation_timestamp(namespace)
    return is_older and bool(dig(volume, "spec", "claimRef", "uid"))


def dataset_claims(site: Site) -> Iterator[SharedStorageClaim]:
    """Yield a PersistentVolumeClaim for each data set and namespace, even if its name is taken."""
    share, settings = shared_storage_settings(site), site.settings
    namespaces = [*namespaces_with_shared_claim(settings), *(team.name for team in settings.teams)]
    for dataset in share.datasets:
        given = share.mount_options if dataset.mount_options is None else dataset.mount_options
        # The kubelet ignores a volume's `readOnly`, so only `ro` stops a member's pod from writing.
        options = [*(option for option in given if option not in ("ro", "rw")), "ro"]
        for namespace in dict.fromkeys(namespaces):
            volume, place = (
                static_volume_name(namespace, dataset.name),
                share.dataset_folder(dataset),
            )
            yield SharedStorageClaim(
                namespace, dataset.name, volume, place, options, is_dataset=True
            )


def is_claim_name_taken(site: Site, claim: SharedStorageClaim) -> bool:
    """Return whether another PersistentVolumeClaim already has this claim's name and namespace."""
    live = live_claims(site).get((claim.namespace, claim.name))
    return live is not None and not (
        is_managed_by_mlrack(live) and live["spec"].get("volumeName") == claim.volume
    )


def wanted_claims(site: Site) -> list[SharedStorageClaim]:
    # A team's own claim must never be marked as a data set's, which prune may delete.
    datasets = (claim for claim in dataset_claims(site) if not is_claim_name_taken(site, claim))
    return [*shared_claims(site), *datasets]


def claim_objects(site: Site) -> list[Obj]:
    share = shared_storage_settings(site)
    driver = csi_driver_name(share)
    claims = [
        (claim, claim.place and csi_source(driver, claim.place, claim.volume))
        for claim in wanted_claims(site)
    ]
    return site.render(
        "shared_storage/claims.yaml.j2",
        claims=claims,
        class_name=share.class_name,
        size=SHARED_CLAIM_SIZE,
        # The EFS driver refuses to mount a volume that is ReadOnlyMany.
        dataset_mode="ReadOnlyMany" if driver == NFS_DRIVER else "ReadWriteMany",
    )


def stale_claim_ref_edits(site: Site) -> Iterator[ObjectEdit]:
    """Yield the edits that let a retained volume bind to its recreated claim.

    Such a volume keeps the deleted claim's UID in `claimRef`, and so refuses the new claim.
    """
    wanted = {claim.volume for claim in wanted_claims(site)}
    existing = {claim["metadata"]["uid"] for claim in live_claims(site).values()}
    for volume in live_volumes(site):
        uid = dig(volume, "spec", "claimRef", "uid")
        if name_of(volume) in wanted and uid and uid not in existing:
            patch = {"spec": {"claimRef": {"uid": None, "resourceVersion": None}}}
            yield merge_patch_edit(
                site, volume, patch, "its claim was deleted; the files are as they were"
            )
