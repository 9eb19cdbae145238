"""Where a cluster's Pipelines keeps its data, and which version wrote that."""

from collections.abc import Mapping
from typing import NamedTuple

from mlrack.component import JobKind
from mlrack.errors import MlrackError
from mlrack.kube.gates import WorkloadReady
from mlrack.kube.objects import Obj, Ref, annotations, dig, is_deleted, is_true, name_of
from mlrack.kube.pods import pods_of
from mlrack.pins import numbers
from mlrack.site import Site

NAME, NAMESPACE = "pipelines", "kubeflow"
#: In the record during a restore: `backup`, the services' `replicas`, and whether it is `loaded`.
RESTORING = "restore"
#: Annotation on MySQL's claim. There it outlives an uninstall, and a lost record.
MULTI_USER = "mlrack/multi-user"
#: A Secret's data, in base64.
Keys = Mapping[str, str]


class Store(NamedTuple):
    deployment: str
    claim: str
    secret: Ref
    port: int

    def live(self, site: Site) -> Obj | None:
        return site.live.get("apps/v1", "Deployment", self.deployment, NAMESPACE)

    def holds_data(self, site: Site) -> bool:
        if not site.enabled(NAME) and NAME not in site.record.components:
            return False  # Someone else's Pipelines is theirs to back up.
        if claim := site.live.get("v1", "PersistentVolumeClaim", self.claim, NAMESPACE):
            return dig(claim, "status", "phase") != "Pending" and not is_deleted(claim)
        return bool(self.live(site))  # A patch may have given it another volume.

    def keys(self, site: Site) -> Keys | None:
        secret = site.live.get("v1", "Secret", self.secret.name, NAMESPACE)
        return secret and secret.get("data", {})

    def require_running(self, site: Site) -> Obj:
        live = self.live(site)
        if not live or not live["spec"].get("replicas", 1):
            raise MlrackError(
                f"Pipelines' data on {NAMESPACE}/{self.claim} is out of reach: "
                f"Deployment/{NAMESPACE}/{self.deployment} does not run.",
                f"Deploy Pipelines {data_version(site)}".rstrip() + " first.",
            )
        return live

    def ready_pod(self, site: Site) -> Obj:
        live = self.require_running(site)
        site.waiter.wait([WorkloadReady(live)])
        for pod in pods_of(site.cluster, live):
            if is_true(pod, "Ready"):
                return pod
        raise MlrackError(f"No pod of {Ref.of(live)} is ready.", "Run again when one is.")


_S3_SECRET = Ref("", "Secret", NAMESPACE, "mlpipeline-minio-artifact")
MYSQL = Store("mysql", "mysql-pv-claim", Ref("", "Secret", NAMESPACE, "mysql-secret"), 3306)
SEAWEEDFS = Store("seaweedfs", "seaweedfs-pvc", _S3_SECRET, 8333)
#: That of an older Pipelines, which is about to be adopted.
MINIO = Store("minio", "minio-pvc", _S3_SECRET, 9000)


def stores(site: Site) -> list[Store]:
    """Those with data, the database first."""
    objects = [store for store in (SEAWEEDFS, MINIO) if store.holds_data(site)][:1]
    return [MYSQL, *objects] if MYSQL.holds_data(site) else objects


def data_version(site: Site) -> str:
    """The record comes last, since it names a new version before that is applied."""
    server = site.live.get("apps/v1", "Deployment", "ml-pipeline", NAMESPACE)
    config = site.live.get("v1", "ConfigMap", "pipeline-install-config", NAMESPACE)
    [first, *_] = dig(server, "spec", "template", "spec", "containers") or [{}]
    versions = (
        first.get("image", "").partition("@")[0].rpartition("/")[2].partition(":")[2],
        dig(config, "data", "appVersion", default=""),
        site.record.of(NAME).version,
    )
    return next(filter(numbers, versions), "")


def claim_of(site: Site, store: Store) -> Obj | None:
    claims = site.live.list("v1", "PersistentVolumeClaim", NAMESPACE)
    return next((c for c in claims if name_of(c) == store.claim and not is_deleted(c)), None)


def is_multi_user(site: Site) -> bool:
    """As its data was last served."""
    return MULTI_USER in annotations(claim_of(site, MYSQL))


def unfinished_runs(site: Site) -> list[Obj]:
    home = None if is_multi_user(site) else NAMESPACE
    return JobKind("argoproj.io/", "Workflow", home).unfinished(site)


def cluster_id(site: Site) -> str:
    return str(dig(site.live.get("v1", "Namespace", "kube-system"), "metadata", "uid"))


def refuse_while_restoring(site: Site) -> None:
    if (begun := site.recall(RESTORING)) and not begun["loaded"]:
        raise MlrackError(
            f"The restore of {begun['backup']} has not ended, so Pipelines' data is incomplete.",
            "Run that `mlrack restore` again. To give it up, run `mlrack uninstall INVENTORY "
            "--data only=pipelines`.",
        )
