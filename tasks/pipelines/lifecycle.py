"""Define how Pipelines is adopted, upgraded and removed. Its database cannot be downgraded."""

from collections.abc import Iterator

from mlrack.backup.applications import PIPELINES
from mlrack.backup.pipelines import (
    MINIO,
    MYSQL,
    NAMESPACE,
    SEAWEEDFS,
    pipeline_run_job_kind,
    unfinished_restore_note_key,
)
from mlrack.backup.upgrade import BackupBeforeUpgrade
from mlrack.component import DisruptiveChange, JobKind, PruneLoss, Step, Upgrade
from mlrack.errors import Problem, warning_problem
from mlrack.kube.compare import ObjectDiff
from mlrack.kube.objects import Obj, Ref, dig, object_stub
from mlrack.pins import version_numbers
from mlrack.site import Site
from mlrack.stack.programs import main_image_name_and_tag
from mlrack.tasks.common import kubeflow
from mlrack.tasks.common.edits import ObjectEdit, ObjectEditsStep, merge_patch_edit
from mlrack.tasks.common.kubeflow import SharedWithKubeflowRules
from mlrack.tasks.common.public_keys import password_change_disruptions

from . import multi_user
from .access import CLOSING_POLICY
from .images import ArgoImagePullDefaults
from .neighbours import NEIGHBOURS

_RBAC = "rbac.authorization.k8s.io/v1"
_RUNNER = {"kind": "ServiceAccount", "name": "pipeline-runner", "namespace": NAMESPACE}
# The objects that upstream's dev overlay adds for Google Cloud's console, and those that later
# versions dropped.
_EXTRAS = (
    ("apps/v1", "Deployment", "proxy-agent"),
    ("v1", "ConfigMap", "inverse-proxy-config"),
    ("v1", "ServiceAccount", "proxy-agent-runner"),
    (_RBAC, "Role", "proxy-agent-runner"),
    (_RBAC, "RoleBinding", "proxy-agent-runner"),
    ("networking.k8s.io/v1", "NetworkPolicy", CLOSING_POLICY),
)
_APPLICATION_CONTROLLER = (
    ("apps/v1", "Deployment", "controller-manager"),
    ("app.k8s.io/", "Application", "pipeline"),
    ("v1", "Service", "controller-manager-service"),
    ("v1", "ServiceAccount", "application"),
    (_RBAC, "Role", "application-manager-role"),
    (_RBAC, "RoleBinding", "application-manager-rolebinding"),
)


class PipelinesRules(SharedWithKubeflowRules):
    main = "ml-pipeline"
    image_fields = ArgoImagePullDefaults()
    neighbours = NEIGHBOURS
    amd64_images = (
        "gcr.io/tfx-oss-public/ml_metadata_store_server:*",
        "ghcr.io/kubeflow/kfp-metadata-writer:*",
        "ghcr.io/kubeflow/kfp-*:2.1[0-6].*",
    )
    finalizers = ("workflows.argoproj.io/artifact-gc",)
    notes = (unfinished_restore_note_key(PIPELINES.component),)
    runtime_objects = (
        object_stub(
            "admissionregistration.k8s.io/v1",
            "MutatingWebhookConfiguration",
            f"cache-webhook-{NAMESPACE}",
        ),
        object_stub("v1", "Secret", "webhook-server-tls", NAMESPACE),
    )

    def kinds_of_jobs(self, site: Site) -> tuple[JobKind, ...]:
        return (pipeline_run_job_kind(site),)

    def manual_install_leftovers(self, site: Site) -> Iterator[Obj]:
        if kubeflow.has_foreign_kubeflow(site):
            return
        api, kind, name = _APPLICATION_CONTROLLER[0]
        controller = site.live.get(api, kind, name, NAMESPACE)
        is_dev = main_image_name_and_tag(controller)[0] == "application-crd-controller"
        names = (*_EXTRAS, *(_APPLICATION_CONTROLLER if is_dev else ()))
        yield from filter(None, (site.live.get(a, k, n, NAMESPACE) for a, k, n in names))
        yield from (
            binding for binding, others in _runner_cluster_admin_bindings(site) if not others
        )

    def loss_if_pruned(self, site: Site, ref: Ref) -> PruneLoss | None:
        if ref.kind == "Ingress":
            return PruneLoss("pipelines_ingress", str(ref))
        if ref.kind == "Service" and ref.name.endswith("-nodeport"):
            return PruneLoss("pipelines_node_ports", str(ref))
        is_runners = (ref.kind, ref.name) == ("RoleBinding", "mlrack-pipeline-runner")
        is_runners &= not site.settings.kubeflow_enabled
        if is_runners and "local_queues" not in site.settings.model_fields_set:
            return PruneLoss("queue_namespace", f"the pipelines' access to {ref.namespace}")
        return None

    def disruptive_changes(self, site: Site, diff: ObjectDiff) -> Iterator[DisruptiveChange]:
        return password_change_disruptions(site, PIPELINES, diff)

    def reason_to_delay_upgrade(self, site: Site, upgrade: Upgrade) -> str:
        # A move between standalone and multi-user mode affects other components too. It cannot be
        # put off like an upgrade, so preflight refuses it instead.
        return (
            ""
            if multi_user.is_multi_user_mode_changing(site)
            else BackupBeforeUpgrade(site, upgrade).reason_to_hold_upgrade()
        )

    def steps_before_upgrade(self, site: Site, upgrade: Upgrade) -> Iterator[Step]:
        yield _pre_upgrade_backup_step(site, upgrade)
        yield ObjectEditsStep(
            site, "pipelines", "Pipelines: prepare the move", multi_user.cache_certificate_deletions
        )
        if site.settings.adopt:
            yield ObjectEditsStep(
                site,
                "pipelines",
                "Pipelines: end its steps' admin rights",
                _revoke_runner_cluster_admin,
            )

    def check_upgrade(self, site: Site, upgrade: Upgrade) -> Iterator[Problem]:
        yield from _check_not_a_downgrade(site, upgrade)
        yield from _check_artifacts_left_in_minio(site, upgrade)
        backup = _pre_upgrade_backup_step(site, upgrade)
        if isinstance(backup, multi_user.BackupBeforeMultiUserSwitch):
            yield from backup.missing_backup_errors()
        yield from backup.backup_warnings()
        if (
            upgrade.running
            and not version_numbers(upgrade.running)
            and version_numbers(upgrade.wanted)
        ):
            yield warning_problem(
                "pipelines",
                f"It runs `{upgrade.running}` images, whose database may be newer than "
                f"{upgrade.wanted} expects.",
                "If it does not start, restore the backup from before its upgrade.",
            )


def _runner_cluster_admin_bindings(site: Site) -> Iterator[tuple[Obj, list[Obj]]]:
    """Yield each binding that makes every pipeline cluster-admin, with its other subjects."""
    for kind in ("ClusterRoleBinding", "RoleBinding"):
        for binding in site.live.list(_RBAC, kind):
            subjects = binding.get("subjects") or []
            others = [each for each in subjects if {k: each.get(k) for k in _RUNNER} != _RUNNER]
            if binding["roleRef"]["name"] == "cluster-admin" and others != subjects:
                yield binding, others


def _revoke_runner_cluster_admin(site: Site) -> Iterator[ObjectEdit]:
    """Remove pipeline-runner from the cluster-admin bindings that have other subjects too.

    Those subjects must keep their rights. Adoption deletes a binding that names only the runner.
    """
    for binding, others in _runner_cluster_admin_bindings(site):
        if others:
            yield merge_patch_edit(
                site, binding, {"subjects": others}, "pipeline-runner is taken out"
            )


def _pre_upgrade_backup_step(site: Site, upgrade: Upgrade) -> BackupBeforeUpgrade:
    is_moving = (
        multi_user.is_multi_user_mode_changing(site) and site.settings.move_pipelines is True
    )
    return (multi_user.BackupBeforeMultiUserSwitch if is_moving else BackupBeforeUpgrade)(
        site, upgrade
    )


def _check_not_a_downgrade(site: Site, upgrade: Upgrade) -> Iterator[Problem]:
    config = upgrade.diff("ConfigMap", "pipeline-install-config")
    claim = upgrade.diff("PersistentVolumeClaim", MYSQL.claim)
    pairs = [(upgrade.running, upgrade.wanted)]
    if config:  # The ConfigMap names the version even where the image tags do not.
        old, new = (dig(obj, "data", "appVersion") or "" for obj in (config.live, config.desired))
        pairs.append((old, new))
    # After an uninstall, only the record says which version wrote the data.
    if claim is None or claim.live:
        recorded = site.record.of("pipelines").version
        pairs.append((recorded, site.settings.version_of("pipelines")))
    for old, new in pairs:
        if version_numbers(new) and version_numbers(old) > version_numbers(new):
            yield Problem(
                "pipelines",
                f"This would be a downgrade from {old} to {new}, which cannot read its database.",
                f'Set pipelines_version = "{old}", or start afresh with '
                "`mlrack uninstall --delete-data --data only=pipelines`.",
            )
            return


def _check_artifacts_left_in_minio(site: Site, upgrade: Upgrade) -> Iterator[Problem]:
    store = upgrade.diff("PersistentVolumeClaim", SEAWEEDFS.claim)
    is_new = store and not store.live
    if is_new and site.live.get("v1", "PersistentVolumeClaim", MINIO.claim, NAMESPACE):
        yield Problem(
            "pipelines",
            "Its artifacts are in MinIO, and this version keeps them in SeaweedFS, which starts "
            f"empty. They stay on the claim {NAMESPACE}/{MINIO.claim}, where Pipelines does not "
            "see them.",
            "Copy them over afterwards."
            if site.settings.upgrade_from_minio
            else "Set upgrade_from_minio = True to accept that, and copy them over afterwards.",
            warning=site.settings.upgrade_from_minio,
        )
