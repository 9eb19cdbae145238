"""Find where a cluster's Pipelines keeps its data, and which version wrote that data."""

from mlrack.backup.stores import MYSQL_PORT, DatabaseOrObjectStore
from mlrack.backup.stores import NAMESPACE as NAMESPACE
from mlrack.component import JobKind
from mlrack.errors import MlrackError
from mlrack.kube.objects import Obj, Ref, annotations, dig, is_deleted, name_of
from mlrack.pins import version_numbers
from mlrack.site import Site

NAME = "pipelines"
#: The annotation that marks Pipelines as multi-user. It is on MySQL's claim, where it outlives an
#: uninstall and a lost record.
MULTI_USER = "mlrack/multi-user"

MYSQL = DatabaseOrObjectStore(
    NAME,
    "mysql",
    "mysql-pv-claim",
    Ref("", "Secret", NAMESPACE, "mysql-secret"),
    MYSQL_PORT,
    (("password", ""),),
)
SEAWEEDFS = DatabaseOrObjectStore(
    NAME,
    "seaweedfs",
    "seaweedfs-pvc",
    Ref("", "Secret", NAMESPACE, "mlpipeline-minio-artifact"),
    8333,
    (("accesskey", "minio"), ("secretkey", "minio123")),
)
#: The object store of an older Pipelines installation that is about to be adopted.
MINIO = SEAWEEDFS._replace(deployment="minio", claim="minio-pvc", port=9000)


def stores_holding_pipelines_data(site: Site) -> list[DatabaseOrObjectStore]:
    """Return Pipelines' database and object store, in that order, if they hold data."""
    objects = [store for store in (SEAWEEDFS, MINIO) if store.holds_data(site)][:1]
    return [MYSQL, *objects] if MYSQL.holds_data(site) else objects


def version_that_wrote_data(site: Site) -> str:
    """Return the Pipelines version that wrote the data, or "" if it is unknown.

    mlrack's record of installed objects is consulted last, since it names a new version before that
    version is applied.
    """
    server = site.live.get("apps/v1", "Deployment", "ml-pipeline", NAMESPACE)
    config = site.live.get("v1", "ConfigMap", "pipeline-install-config", NAMESPACE)
    [first, *_] = dig(server, "spec", "template", "spec", "containers") or [{}]
    versions = (
        first.get("image", "").partition("@")[0].rpartition("/")[2].partition(":")[2],
        dig(config, "data", "appVersion", default=""),
        site.record.of(NAME).version,
    )
    return next(filter(version_numbers, versions), "")


def volume_claim_of(site: Site, store: DatabaseOrObjectStore) -> Obj | None:
    claims = site.live.list("v1", "PersistentVolumeClaim", NAMESPACE)
    return next((c for c in claims if name_of(c) == store.claim and not is_deleted(c)), None)


def is_multi_user(site: Site) -> bool:
    """Return whether Pipelines' data was last served in multi-user mode."""
    return MULTI_USER in annotations(volume_claim_of(site, MYSQL))


def pipeline_run_job_kind(site: Site) -> JobKind:
    return JobKind("argoproj.io/", "Workflow", None if is_multi_user(site) else NAMESPACE)


def unfinished_runs(site: Site) -> list[Obj]:
    return pipeline_run_job_kind(site).unfinished_jobs(site)


def cluster_id(site: Site) -> str:
    return str(dig(site.live.get("v1", "Namespace", "kube-system"), "metadata", "uid"))


def unfinished_restore_note_key(component: str) -> str:
    """Return the key of the note that marks a component's restore from backup as unfinished.

    mlrack keeps the note in the cluster. It has the `backup`, the services' `replicas`, and whether
    the data is `loaded`.
    """
    return "restore" if component == NAME else f"restore_{component}"


def refuse_while_restoring(site: Site, component: str = NAME) -> None:
    if (begun := site.get_persistent_note(unfinished_restore_note_key(component))) and not begun[
        "loaded"
    ]:
        raise MlrackError(
            f"The restore of {begun['backup']} has not ended, so the data of {component} is "
            "incomplete.",
            "Run that `mlrack restore` again. To abandon the restore, run "
            f"`mlrack uninstall --data only={component}`.",
        )
