"""Shared storage: a CSI driver, a class, and a ReadWriteMany claim in each namespace that asks."""

from collections.abc import Iterable, Iterator

from mlrack import pins, preflight, sources
from mlrack.component import Loss, Rules
from mlrack.deploy import component
from mlrack.errors import Problem, caution
from mlrack.kube.gates import FieldIs
from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import Obj, Ref, dig, labels, name_of, named, select
from mlrack.kube.ownership import is_ours
from mlrack.lifecycle.programs import container_running
from mlrack.operations import kubernetes
from mlrack.operations.kubernetes import READY
from mlrack.preflight.neighbours import use_theirs
from mlrack.settings import Settings
from mlrack.settings.storage import SharedStorage as Share
from mlrack.settings.teams import SHARED_CLAIM_SIZE, shared_namespaces
from mlrack.site import Site
from mlrack.stack import kubeflow
from mlrack.tasks.common.edits import Edit, Edits, patching
from mlrack.tasks.common.mounts import pods_mounting
from mlrack.tasks.gpu_operator.placement import placed

NFS_DRIVER = "nfs.csi.k8s.io"
EFS_DRIVER = "efs.csi.aws.com"

_STORAGE = "storage.k8s.io/v1"
_PINS = {NFS_DRIVER: "csi-nfs", EFS_DRIVER: "csi-efs"}
_PLUGINS = {NFS_DRIVER: ["*nfsplugin"], EFS_DRIVER: ["*aws-efs-csi-driver"]}


def _is_wanted(settings: Settings) -> bool:
    return settings.shared_storage is not None


def _version(settings: Settings) -> str:
    share = settings.shared_storage
    return pins.versions(_PINS[_driver(share)])[-1] if share else ""


class _Rules(Rules):
    def jobs(self, site: Site) -> Iterator[Obj]:
        recorded = site.record.of("shared_storage").objects
        drivers = {ref.name for ref in recorded if ref.kind == "CSIDriver"}
        return pods_mounting(site, lambda spec: dig(spec, "csi", "driver") in drivers)

    def loss(self, site: Site, ref: Ref) -> Loss | None:
        return (
            Loss("shared_storage", str(ref)) if ref.kind in ("CSIDriver", "StorageClass") else None
        )


@component("shared_storage", "Shared storage", enabled=_is_wanted, version=_version, rules=_Rules())
def install(site: Site) -> None:
    preflight.check(_problems, site)
    kubernetes.apply("driver", _driver_and_class(site))
    kubernetes.wait("it serves", READY)

    kubernetes.after("teams")  # A Profile's namespace is made for it.
    kubernetes.run(Edits(site, "shared_storage", "Free retained volumes", _releases))
    kubernetes.apply("claims", lambda: _claims(site))
    claims = select(_claims(site), "PersistentVolumeClaim")
    kubernetes.wait("the claims are bound", FieldIs(claims, ("status", "phase"), "Bound"))


def _problems(site: Site) -> Iterable[Problem]:
    yield from _migrations(site)
    yield from _class_taken(site)
    providers = [dig(node, "spec", "providerID", default="") for node in site.nodes]
    if _driver(_share(site)) == EFS_DRIVER and not any(p.startswith("aws:") for p in providers):
        yield caution(
            "shared_storage",
            "No node says that it runs on AWS, and the EFS driver starts nowhere else.",
            "Outside AWS, give a mount target's address as `server`, and no `file_system_id`.",
        )


def _driver_and_class(site: Site) -> list[Obj]:
    share = _share(site)
    # A driver that the site or its cloud installed is used, and left alone.
    driver = site.live.get(_STORAGE, "CSIDriver", _driver(share))
    objects = []
    if theirs := _foreign_driver(site, driver):
        use_theirs(f"driver {_driver(share)}", Ref.of(theirs))
    else:
        objects = placed(site, sources.load([_PINS[_driver(share)]], None, mirror=site.mirror))
    teams, live = {team.name for team in site.settings.teams}, kubeflow.namespaces(site)
    for name in shared_namespaces(site.settings):
        if name not in teams and (name not in live or is_ours(live[name])):
            objects.append(named("v1", "Namespace", name))
    return objects + site.render("shared_storage/class.yaml.j2", share=share, driver=_driver(share))


def _foreign_driver(site: Site, registered: Obj | None) -> Obj | None:
    if registered:
        return None if is_ours(registered) else registered
    # A driver works without that object too. Under another driver name it is no rival.
    for daemon_set in site.live.list("apps/v1", "DaemonSet"):
        plugin = container_running(daemon_set, _PLUGINS[_driver(_share(site))])
        words = " ".join(plugin.get("args") or [])
        renamed = "drivername" in words and NFS_DRIVER not in words
        if plugin and not renamed and not is_ours(daemon_set):
            return daemon_set
    return None


def _class_taken(site: Site) -> Iterator[Problem]:
    """The default is also the name that the driver's own examples give a class."""
    share = _share(site)
    ref = Ref("storage.k8s.io", "StorageClass", "", share.class_name)
    live = None if ref in site.record.refs() else site.live.get(_STORAGE, ref.kind, ref.name)
    if not live or is_ours(live):
        return
    place = [dig(live, "parameters", key) for key in ("server", "share")]
    if live["provisioner"] != _driver(share) or (
        share.server and place != [share.server, share.path]
    ):
        yield Problem(
            "shared_storage",
            f"{ref} is the cluster's own, and leads to other storage.",
            'To keep both, name another in shared_storage, such as "storage_class": "ml-shared".',
        )


def _share(site: Site) -> Share:
    assert site.settings.shared_storage is not None
    return site.settings.shared_storage


def _driver(share: Share) -> str:
    return NFS_DRIVER if share.server else EFS_DRIVER


def _claims(site: Site) -> list[Obj]:
    """A claim binds one volume, so each namespace has a volume of its own on the same files."""
    share = _share(site)
    volumes = {
        namespace: (name := f"mlrack.{namespace}.{share.claim_name}", _source(share, name))
        for namespace in shared_namespaces(site.settings)
    }
    return site.render(
        "shared_storage/claims.yaml.j2", share=share, volumes=volumes, size=SHARED_CLAIM_SIZE
    )


def _source(share: Share, volume: str) -> Obj:
    if share.server:
        attributes = {"server": share.server, "share": share.path}
        return {"driver": NFS_DRIVER, "volumeHandle": volume, "volumeAttributes": attributes}
    folder = "" if share.path == "/" else f":{share.path}"
    return {"driver": EFS_DRIVER, "volumeHandle": f"{share.file_system_id}{folder}"}


def _place(source: Obj) -> str:
    attributes = source.get("volumeAttributes", {})
    if source["driver"] == NFS_DRIVER:
        return f"{attributes.get('server')}:{attributes.get('share')}"
    return str(source["volumeHandle"])


def _migrations(site: Site) -> Iterator[Problem]:
    """A volume's source cannot be changed, so a new server would never reach it."""
    share = _share(site)
    wanted = _place(_source(share, ""))
    for volume in site.live.list("v1", "PersistentVolume"):
        name, spec = name_of(volume), volume["spec"]
        static = labels(volume).get(COMPONENT) == "shared_storage"
        of_class = share.server and spec.get("storageClassName") == share.class_name
        if "csi" not in spec or not (static or of_class) or _place(spec["csi"]) == wanted:
            continue
        claim = "/".join(dig(spec, "claimRef", key, default="?") for key in ("namespace", "name"))
        yield Problem(
            "shared_storage",
            f"This is a migration: the volume {name} of the claim {claim} is on "
            f"{_place(spec['csi'])}, and cannot be pointed at {wanted}.",
            "Put the setting back. Or stop the claim's pods, copy the files, and delete the claim "
            "and the volume, which deletes no file.",
            warning=not static,
        )


def _releases(site: Site) -> Iterator[Edit]:
    """A retained volume remembers its deleted claim's UID, and so refuses that claim made anew."""
    wanted = {name_of(obj) for obj in select(_claims(site), "PersistentVolume")}
    claims = site.live.list("v1", "PersistentVolumeClaim", metadata_only=True)
    existing = {claim["metadata"]["uid"] for claim in claims}
    for volume in site.live.list("v1", "PersistentVolume"):
        uid = dig(volume, "spec", "claimRef", "uid")
        if name_of(volume) in wanted and uid and uid not in existing:
            patch = {"spec": {"claimRef": {"uid": None, "resourceVersion": None}}}
            yield patching(site, volume, patch, "its claim was deleted; the files are as they were")
