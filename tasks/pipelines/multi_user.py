"""Run Pipelines in multi-user mode, and move its data between that mode and standalone."""

from collections.abc import Iterator

from mlrack.backup.pipelines import (
    MULTI_USER,
    MYSQL,
    SEAWEEDFS,
    is_multi_user,
    unfinished_runs,
    volume_claim_of,
)
from mlrack.backup.upgrade import BackupBeforeUpgrade
from mlrack.errors import Problem, short_list
from mlrack.kube.client import Client
from mlrack.kube.objects import (
    Obj,
    Ref,
    annotations,
    creation_timestamp,
    dig,
    ensure_dict,
    is_deleted,
    name_of,
    namespace_of,
    of_kind,
)
from mlrack.kube.wait import Gate, PendingReason
from mlrack.site import Site
from mlrack.tasks.common.apis import KUBEFLOW_API
from mlrack.tasks.common.edits import ObjectEdit, deletion_edit

from .access import CLOSING_POLICY
from .data import NAMESPACE

# The label selector for the namespaces that get their own keys to the object store.
_SERVED = "pipelines.kubeflow.org/enabled=true"
# The ports of the object store's S3 and IAM APIs, which require a key.
_KEYED_PORTS = ["8333", "8111"]
# The objects that hold the cache webhook's certificate. Standalone and multi-user mode issue it in
# different ways, and each fails on the other's objects.
_CACHE = (
    ("cert-manager.io/", "Certificate", "kfp-cache-cert", NAMESPACE),
    ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "cache-webhook-kubeflow"),
    ("v1", "Secret", "webhook-server-tls", NAMESPACE),
)


def adapt_manifests_for_multi_user(objects: list[Obj]) -> list[Obj]:
    """Return the objects adjusted for multi-user mode, with the database's claim marked as such."""
    for claim in of_kind(objects, "PersistentVolumeClaim", MYSQL.claim):
        ensure_dict(claim, "metadata", "annotations")[MULTI_USER] = "true"
    for policy in of_kind(objects, "AuthorizationPolicy", "seaweedfs-service"):
        # The store's other ports ask for no key, and only a NetworkPolicy would close them.
        for rule in (each for each in policy["spec"]["rules"] if not each):
            rule["to"] = [{"operation": {"ports": _KEYED_PORTS}}]
    # This NetworkPolicy is already applied with Kubeflow's namespace.
    return [obj for obj in objects if name_of(obj) != CLOSING_POLICY]


def is_multi_user_mode_changing(site: Site) -> bool:
    """Return whether the settings move existing data between standalone and multi-user mode."""
    return (
        bool(volume_claim_of(site, MYSQL)) and is_multi_user(site) != site.settings.kubeflow_enabled
    )


def check_multi_user_settings(site: Site, objects: list[Obj]) -> Iterator[Problem]:
    if is_multi_user_mode_changing(site):
        yield from _check_mode_switch_is_safe(site)
    if not site.settings.kubeflow_enabled:
        return
    if not any(dig(each, "data", "MULTIUSER") == "true" for each in of_kind(objects, "ConfigMap")):
        cause = "It is not a multi-user Pipelines, and so would show everyone's runs to everyone."
        yield Problem("pipelines_source", cause, "Leave it out, or build it on the multi-user one.")


def _check_mode_switch_is_safe(site: Site) -> Iterator[Problem]:
    settings = site.settings
    if not settings.move_pipelines:
        yield Problem(
            "pipelines",
            "Multi-user Pipelines hides the runs and experiments so far, which belong to no team, "
            "and shows the uploaded pipelines to everyone. Its claims and keys stay."
            if settings.kubeflow_enabled
            else "Standalone Pipelines has no login, and shows every team's runs to everyone.",
            "Run once with `--data move_pipelines=true` if that is meant. It backs up first.",
        )
    elif settings.move_pipelines is True and not settings.backup_folder:
        cause = (
            "Pipelines is backed up before it switches between standalone and multi-user, and no "
            "backup folder is set."
        )
        yield Problem("backup_folder", cause, f"Set it. {BackupBeforeMultiUserSwitch.without}")
    if not settings.disrupt_jobs and (runs := unfinished_runs(site)):
        cause = (
            "Switching between standalone and multi-user would break these runs: "
            f"{short_list(map(Ref.of, runs))}."
        )
        yield Problem("pipelines", cause, "Let them end, or give `--data disrupt_jobs=true`.")
    recurring = site.live.list(KUBEFLOW_API, "ScheduledWorkflow")
    if active := [Ref.of(each) for each in recurring if dig(each, "spec", "enabled")]:
        cause = (
            "Switching between standalone and multi-user would hide these recurring runs: "
            f"{short_list(active)}."
        )
        yield Problem("pipelines", cause, "Disable them in its UI, and recreate them afterwards.")


class BackupBeforeMultiUserSwitch(BackupBeforeUpgrade):
    name = "Pipelines: back up before the move"
    occasion = "move"
    without = "To move without a backup, give --data move_pipelines=without-backup."

    def is_due(self) -> bool:
        return bool(self._site.settings.backup_folder) and is_multi_user_mode_changing(self._site)


def cache_certificate_deletions(site: Site) -> Iterator[ObjectEdit]:
    for live in (
        filter(None, (site.live.get(*each) for each in _CACHE))
        if is_multi_user_mode_changing(site)
        else ()
    ):
        yield deletion_edit(
            site, live, "it is recreated after the switch between standalone and multi-user"
        )


def stale_team_secret_deletions(site: Site) -> Iterator[ObjectEdit]:
    """Delete the teams' keys that are older than the object store's claim.

    A team's key is created only once, and a new store does not know the keys of the previous one.
    """
    born = dig(volume_claim_of(site, SEAWEEDFS), "metadata", "creationTimestamp", default="")
    for secret in _team_object_store_secrets(site.cluster):
        if creation_timestamp(secret) < born:
            yield deletion_edit(site, secret, "the object store is newer, and makes new ones")


class TeamObjectStoreKeysGate(Gate):
    subject = "the teams' keys to the object store"

    def check(self, client: Client) -> PendingReason | None:
        having = set(map(namespace_of, _team_object_store_secrets(client)))
        served = client.list("v1", "Namespace", labels=_SERVED, metadata_only=True)
        lacking = [name_of(o) for o in served if name_of(o) not in having and not is_deleted(o)]
        controller = f"{NAMESPACE}/kubeflow-pipelines-profile-controller"
        reason = f"{controller} has made none for {short_list(lacking)}"
        return PendingReason(reason) if lacking else None


def _team_object_store_secrets(client: Client) -> list[Obj]:
    named = f"metadata.name={SEAWEEDFS.secret.name},metadata.namespace!={NAMESPACE}"
    found = client.list("v1", "Secret", fields=named, metadata_only=True)
    return [
        each for each in found if "metacontroller.k8s.io/decorator-controller" in annotations(each)
    ]
