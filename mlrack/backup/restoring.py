"""Brings a backup back. All that can refuse it comes before the first write."""

from contextlib import ExitStack

from mlrack.backup import artifacts, pipelines
from mlrack.backup.database import Database
from mlrack.backup.layout import ARTIFACTS, DATABASE, Backup, ClusterState
from mlrack.backup.pipelines import MYSQL, NAMESPACE, RESTORING, SEAWEEDFS, Keys, Store
from mlrack.backup.progress import progress
from mlrack.errors import MlrackError, some
from mlrack.kube.client import Client
from mlrack.kube.gates import Each, WorkloadReady
from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import Obj, Ref, dig, labels, name_of, named
from mlrack.kube.ownership import is_ours
from mlrack.kube.parallel import each
from mlrack.kube.pods import has_ended
from mlrack.kube.record import FROM_DEPLOY, Record
from mlrack.kube.wait import Pending
from mlrack.pins import numbers
from mlrack.site import Site

# All others write to the stores, or remember their rows. The deployer would renew a certificate.
_LEFT_RUNNING = (MYSQL.deployment, SEAWEEDFS.deployment, "cache-deployer-deployment")


def restore(site: Site, backup: Backup, *, overwrite: bool, with_data: bool) -> None:
    with progress(site, f"Checking {backup.path}", backup.size) as advance:
        backup.verify(advance)
    state = backup.cluster_state()
    site.before_write()
    if with_data and (backup.has(DATABASE) or backup.has(ARTIFACTS)):
        _restore_with_data(site, backup, state, overwrite)
    else:
        _restore_state(site, backup, state)


def _restore_with_data(site: Site, backup: Backup, state: ClusterState, overwrite: bool) -> None:
    _require_fitting_pipelines(site, backup)
    begun, services = site.recall(RESTORING) or {}, _services(site)
    is_again = begun.get("backup") == backup.manifest.name
    now = {name_of(obj): obj["spec"]["replicas"] for obj in services}
    is_stopped = bool(begun) and not any(now.values())
    replicas = {
        name: count or dig(begun, "replicas", name, default=0) for name, count in now.items()
    }

    def note(*, loaded: bool) -> None:
        site.before_write()
        noted = {"backup": backup.manifest.name, "replicas": replicas, "loaded": loaded}
        site.remember(RESTORING, noted)
        site.save(site.record)

    with ExitStack() as connections:
        target = _Target(site, backup, state, connections)
        # While the services have stayed stopped, all that is there is a killed attempt's.
        at_stake = "" if overwrite or (is_again and is_stopped) else target.data_at_stake()
        if at_stake and is_again and begun["loaded"]:
            site.progress("An earlier attempt has loaded all the data.")
        elif at_stake:
            raise MlrackError(
                f"Pipelines has data that this would overwrite: {at_stake}.",
                "Back it up if you need it, and give --overwrite. Nothing was changed.",
            )
        elif not is_stopped and (runs := some(map(name_of, pipelines.unfinished_runs(site)))):
            raise MlrackError(
                f"Pipeline runs are unfinished, and would write meanwhile: {runs}.",
                "Let them end, or terminate them. Nothing was changed.",
            )
        else:
            _restore_state(site, backup, state)
            note(loaded=False)
            site.progress(f"Stopping {some(replicas)}. If this is cut short, run it again.")
            _scale(site, dict.fromkeys(replicas, 0))
            site.waiter.wait([_Stopped(services)])
            target.load()
            note(loaded=True)
    _start_services(site, replicas)


class _Target:
    """The stores that the backup has data for, logged in to."""

    def __init__(self, site: Site, backup: Backup, state: ClusterState, opened: ExitStack) -> None:
        self._site, self._backup = site, backup
        self._database = self._store = None
        if backup.has(DATABASE):
            self._database = Database(site, _keys(site, MYSQL, state))
        if backup.has(ARTIFACTS):
            keys = _keys(site, SEAWEEDFS, state)
            self._store = opened.enter_context(artifacts.connect(site, SEAWEEDFS, keys))
            with backup.read(ARTIFACTS) as file:
                self._sizes = artifacts.saved_sizes(file)

    def data_at_stake(self) -> str:
        found = []
        if self._database and (tables := self._database.tables_in_use()):
            found.append(f"rows in {some(tables)}")
        if self._store and (places := sorted(self._sizes.keys() & self._store.sizes())):
            found.append(f"the artifacts {some(repr('/'.join(place)) for place in places)}")
        return "; ".join(found)

    def load(self) -> None:
        if self._database:
            self._site.before_write()
            with self._backup.read(DATABASE) as file:
                self._database.load(file)
        if self._store:
            self._site.before_write()
            with self._backup.read(ARTIFACTS) as file:
                self._store.load(file, self._sizes)


def _require_fitting_pipelines(site: Site, backup: Backup) -> None:
    saved, running = backup.manifest.pipelines, pipelines.data_version(site)
    for store, file in ((MYSQL, DATABASE), (SEAWEEDFS, ARTIFACTS)):
        if backup.has(file) and COMPONENT not in labels(store.live(site)):
            raise MlrackError(
                f"There is nothing to restore into: mlrack has installed no {store.deployment}.",
                "Deploy Pipelines, then run this again. To have the old credentials in use, "
                "restore with --credentials-only before that deploy. Nothing was changed.",
            )
    if running and numbers(saved) > numbers(running):
        raise MlrackError(
            f"The backup is of Pipelines {saved}, whose database {running} cannot read.",
            f'Deploy with pipelines_version = "{saved}" or later first. Nothing was changed.',
        )


def _keys(site: Site, store: Store, state: ClusterState) -> Keys:
    """The cluster's own come first: its volumes were set up with those."""
    saved = (each.data for each in state.secrets if each.metadata["name"] == store.secret.name)
    return store.keys(site) or next(saved, {})


def _restore_state(site: Site, backup: Backup, state: ClusterState) -> None:
    """Adds the credentials and the record's entries that the cluster lacks."""
    client = site.cluster
    for saved in state.secrets:
        secret = {"apiVersion": "v1", "kind": "Secret", **saved.model_dump()}
        ref = Ref.of(secret)
        if not (live := client.read(ref)):
            if not client.get("v1", "Namespace", ref.namespace):
                client.apply(named("v1", "Namespace", ref.namespace))
            client.apply(secret)
            site.progress(f"Restored {ref}.")
        elif live.get("data", {}) != saved.data:
            site.progress(f"{ref} differs from the backup's. It stays, since it opens the volume.")
    if (restored := _restored_record(site, backup, state)) != site.record:
        site.save(restored)
        site.progress("Restored the record.")


def _restored_record(site: Site, backup: Backup, state: ClusterState) -> Record:
    """A record that was pieced together has no versions or notes, so the backup's comes first."""
    restored = record = site.record
    if record.recovered or record == Record():
        is_same_cluster = backup.manifest.cluster == pipelines.cluster_id(site)
        restored = Record(notes=dict(state.notes if is_same_cluster else record.notes))
    for name, component in state.components.items():
        entry = restored.components.get(name)
        listed = set(entry.objects if entry else ())
        refs = [ref for ref in map(Ref._make, component.objects) if ref not in listed]
        found = zip(refs, each(site.cluster.read, refs), strict=True)
        if ours := [ref for ref, obj in found if obj and is_ours(obj)]:
            restored = restored.with_objects(name, (entry or component).version, ours)
    listed = restored.refs()
    for name, entry in record.components.items():
        if since_backup := [ref for ref in entry.objects if ref not in listed]:
            if name not in restored.components:  # Of unknown origin, so never pruned as a whole.
                restored.notes[FROM_DEPLOY] = {**restored.notes.get(FROM_DEPLOY, {}), name: True}
            version = restored.components.get(name, entry).version
            restored = restored.with_objects(name, version, since_backup)
    return restored


def _services(site: Site) -> list[Obj]:
    ours = f"{COMPONENT}={pipelines.NAME}"
    found = site.cluster.list("apps/v1", "Deployment", NAMESPACE, labels=ours)
    return [obj for obj in found if name_of(obj) not in _LEFT_RUNNING]


def _start_services(site: Site, replicas: dict[str, int]) -> None:
    site.progress(f"Starting {some(replicas)}.")
    services = _scale(site, replicas)
    try:
        site.waiter.wait([WorkloadReady(services)])
    except MlrackError as error:
        cause = f"The data is restored, but Pipelines has not come back. {error.cause}"
        raise MlrackError(cause, error.remedy) from None
    site.remember(RESTORING, None)
    site.save(site.record)


def _scale(site: Site, replicas: dict[str, int]) -> list[Obj]:
    services = [named("apps/v1", "Deployment", name, NAMESPACE) for name in replicas]
    for obj, count in zip(services, replicas.values(), strict=True):
        site.cluster.patch(obj, {"spec": {"replicas": count}}, subresource="scale")
    return services


class _Stopped(Each):
    """A Deployment's status does not count a pod that is on its way out, but that still writes."""

    def judge(self, client: Client, live: Obj) -> Pending | None:
        selector = dig(live, "spec", "selector", "matchLabels", default={})
        wanted = ",".join(f"{key}={value}" for key, value in selector.items())
        pods = client.list("v1", "Pod", NAMESPACE, labels=wanted)
        running = [name_of(pod) for pod in pods if not has_ended(pod)]
        return Pending(f"pod {running[0]} has not stopped yet") if running else None
