"""Give each team a namespace or a Profile, a quota, roles and queues."""

from collections.abc import Iterable, Iterator
from functools import partial

from mlrack import preflight
from mlrack.deploy import component
from mlrack.errors import Problem, warning_problem
from mlrack.kube.client import Client
from mlrack.kube.gates import FieldEqualsGate, PerObjectGate
from mlrack.kube.names import COMPONENT
from mlrack.kube.normalise import is_custom_resource
from mlrack.kube.objects import Obj, Ref, dig, labels, of_kind
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.kube.wait import Gate, PendingReason
from mlrack.operations import kubernetes
from mlrack.settings import Settings
from mlrack.settings.kubeflow import DASHBOARD
from mlrack.settings.roster.merging import roster_problems
from mlrack.settings.roster_model import team_location
from mlrack.site import Site
from mlrack.tasks.common import kubeflow
from mlrack.tasks.common.edits import ObjectEditsStep
from mlrack.tasks.kueue.main import queues_ready_gate
from mlrack.tasks.pipelines.isolation import teams_allowed_to_use_pipelines
from mlrack.tasks.pipelines.main import pipeline_runner_rbac_objects
from mlrack.tasks.shared_storage.limits import warn_of_denied_storage_classes

from . import kinds, profiles, supplies, walls
from .access import RevokeFormerMembersStep
from .enforcement import network_policy_warnings
from .grants import warn_of_non_member_bindings
from .handover import check_no_data_goes_to_new_members
from .limits import removed_team_limit_edits
from .people import (
    deployed_teams,
    membership_annotation_edits,
    removed_teams,
    teams_with_unrecorded_members,
)
from .promises import CheckGpuQuotasStep, check_gpu_quotas_fit_nodes
from .quotas import resource_quota_hard_limits, team_queues
from .removal import TeamRules, removed_team_queue_stop_edits, removed_team_revocation_edits
from .roles import member_rbac_objects
from .roster import check_rosters


# The component is always enabled, since the last team to be removed must lose its access too.
@component(
    "teams",
    "Teams",
    rules=TeamRules(),
    notes=lambda site: [*kinds.missing_kind_warnings(site), *network_policy_warnings(site)],
    required_components=lambda settings: (DASHBOARD,) if settings.kubeflow_enabled else (),
)
def install(site: Site) -> None:
    teams, removed = site.settings.teams, removed_teams(site)
    own = supplies.team_objects(site)
    noted = partial(
        membership_annotation_edits, unrecorded_teams=teams_with_unrecorded_members(site)
    )
    noting = ObjectEditsStep(site, "teams", "Note the teams' people", noted)
    kubernetes.after("gpu_operator", "nodes", "volcano", "kueue")
    # The members are recorded before any binding changes, so that a killed run forgets nobody.
    if teams or removed:
        kubernetes.run(noting)
    if removed:  # Removed teams come early, so that no later failure can leave them with access.
        kubernetes.run(
            ObjectEditsStep(site, "teams", "Revoke removed teams", removed_team_revocation_edits)
        )
        kubernetes.run(
            ObjectEditsStep(site, "teams", "Limit removed teams", removed_team_limit_edits)
        )
        kubernetes.run(
            ObjectEditsStep(
                site, "teams", "Stop removed teams' queues", removed_team_queue_stop_edits
            )
        )
    if site.settings.roster:
        preflight.check(roster_problems, site.settings)
    if site.settings.roster or "teams" in site.record.components:
        preflight.check(check_rosters, site)
    if teams:
        preflight.check(check_no_data_goes_to_new_members, site)
        preflight.check(warn_of_non_member_bindings, site)
        preflight.check(kinds.check_kinds, site)
        _declare_team_steps(site, own)
    if teams and kubeflow.has_foreign_kubeflow(
        site
    ):  # Only now have the new Profiles made their namespaces.
        kubernetes.run(noting)
    if teams or removed:
        kubernetes.run(
            RevokeFormerMembersStep(
                site, lambda: [*_team_rbac_objects(site), *own] if teams else []
            )
        )
    supplies.declare_service_account_steps(site)
    if kubeflow.mlrack_installed_profile_crd(site) and not site.is_enabled("kubeflow"):
        kubernetes.run(
            ObjectEditsStep(
                site, "teams", "Remove the Profiles", profiles.orphaned_profile_deletions
            )
        )
    if any(
        is_custom_resource(Ref.of(obj)) for obj in own
    ):  # A chart's webhook may have to admit them.
        kubernetes.after(*(entry.name for entry in site.settings.charts))
    kubernetes.apply("the site's own objects", own)


def _declare_team_steps(site: Site, supplied_objects: list[Obj]) -> None:
    """Declare the steps for the site's teams. `supplied_objects` is from `team_objects`."""
    teams, namespaces = site.settings.teams, _team_namespace_objects(site)
    preflight.check(_check_team_prerequisites, site)
    kubernetes.apply("namespaces", namespaces)
    if site.is_enabled("kueue"):
        kubernetes.run(CheckGpuQuotasStep(site))
    # The policies take effect before anyone has access, and before a quota is lifted.
    kubernetes.apply(
        "policies",
        lambda: walls.shared_admission_policies(
            site, supplies.supplied_api_resources(site, supplied_objects)
        ),
    )
    if not kubeflow.has_foreign_kubeflow(site):
        kubernetes.apply("guards", lambda: walls.network_policies_and_limits(site, teams))
        kubernetes.wait("the walls stand", lambda: walls.admission_policy_probes(site))

    if site.is_enabled("kubeflow"):
        kubernetes.apply("profiles", profiles.profile_objects(site))
        kubernetes.wait("the Profiles are served", profiles.ProfilesReconciledGate(site))
        kubernetes.run(
            ObjectEditsStep(
                site,
                "teams",
                "Detach namespaces from their Profiles",
                profiles.profile_owner_ref_removals,
            )
        )
        kubernetes.apply("notebooks' defaults", profiles.pod_defaults(site))
    elif kubeflow.has_foreign_kubeflow(site):
        kubernetes.run(
            ObjectEditsStep(
                site, "teams", "Name the namespaces' owners", profiles.all_owner_annotation_edits
            )
        )
        kubernetes.apply("profiles", lambda: profiles.profile_objects(site))
        kubernetes.wait(
            "the namespaces exist", profiles.NamespacesExistGate([t.name for t in teams])
        )
        kubernetes.run(
            ObjectEditsStep(
                site, "teams", "Mark the namespaces", walls.kubeflow_namespace_label_edits
            )
        )
        kubernetes.apply("guards", lambda: walls.network_policies_and_limits(site, teams))
        kubernetes.wait("the walls stand", lambda: walls.admission_policy_probes(site))
    else:
        kubernetes.apply("quotas", _resource_quota_objects(site))
        kubernetes.wait(
            "the quotas are enforced", _QuotasEnforcedGate(_resource_quota_objects(site))
        )
    kubernetes.apply("roles", _team_rbac_objects(site))
    if site.is_enabled("kueue") or any(team.volcano_queue for team in teams):
        kubernetes.apply("queues", lambda: team_queues(site))
        kubernetes.wait("the queues are open", lambda: _team_queues_open_gates(site))
    if kubeflow.teams_use_kubeflow_profiles(site):
        kubernetes.run(
            ObjectEditsStep(
                site, "teams", "Revoke former owners", profiles.former_owner_binding_deletions
            )
        )
    kubernetes.apply("pull secrets", supplies.kubeflow_team_pull_secrets(site, namespaces))


def _check_team_prerequisites(site: Site) -> Iterable[Problem]:
    yield from _warn_of_uppercase_emails(site.settings)
    yield from check_gpu_quotas_fit_nodes(site)
    yield from warn_of_denied_storage_classes(site)
    if kubeflow.teams_use_kubeflow_profiles(site):
        yield from profiles.check_profile_prerequisites(site)
    if not kubeflow.has_foreign_kubeflow(site):
        yield from _check_namespaces_are_free(site)


def _team_namespace_objects(site: Site) -> list[Obj]:
    marks = {
        team.name: walls.namespace_labels_and_annotations(site, team)
        for team in site.settings.teams
    }
    if kubeflow.has_foreign_kubeflow(site):
        # Each Profile creates its own namespace. mlrack goes on applying only the namespaces that
        # it created before Kubeflow was installed.
        live = site.namespaces
        marks = {
            name: marks[name] for name in marks if name in live and is_managed_by_mlrack(live[name])
        }
    served = site.settings.teams if site.is_enabled("kubeflow") else []
    owners = {team.name: profiles.profile_owner_name(team) for team in served}
    return site.render("teams/namespaces.yaml.j2", teams=marks, owners=owners)


class _QuotasEnforcedGate(PerObjectGate):
    """A gate that waits until each ResourceQuota's status matches its spec.

    Admission enforces the limits in the status, not those in the spec.
    """

    def check_object(self, client: Client, live: Obj) -> PendingReason | None:
        counted = dig(live, "status", "hard") == dig(live, "spec", "hard")
        return None if counted else PendingReason("the quota controller has not seen it yet")


def _resource_quota_objects(site: Site) -> list[Obj]:
    limits = {team.name: resource_quota_hard_limits(site, team) for team in site.settings.teams}
    return site.render("teams/quotas.yaml.j2", limits=limits)


def _team_rbac_objects(site: Site) -> list[Obj]:
    objects = member_rbac_objects(site)
    if kubeflow.teams_use_kubeflow_profiles(site):
        objects += profiles.all_contributor_objects(site)
    if site.is_enabled("pipelines"):
        objects += pipeline_runner_rbac_objects(site, teams_allowed_to_use_pipelines(site))
    return objects


def _team_queues_open_gates(site: Site) -> list[Gate]:
    queues = team_queues(site)
    return [
        queues_ready_gate(queues),
        FieldEqualsGate(of_kind(queues, "Queue"), ("status", "state"), "Open"),
    ]


def _check_namespaces_are_free(site: Site) -> Iterator[Problem]:
    # A namespace that has lost its label, or that a Profile has recreated, is still the team's.
    known = deployed_teams(site)
    for index, team in enumerate(site.settings.teams):
        live = site.namespaces.get(team.name)
        is_theirs = team.name in known or labels(live).get(COMPONENT) in ("teams", "shared_storage")
        if live and not is_theirs and not site.settings.adopt:
            yield Problem(
                team_location(index, team),
                "That namespace exists, and is not a team's. The team would get all that is in it.",
                "Choose another name, or run once with `--data adopt=true` if that is meant.",
            )


def _warn_of_uppercase_emails(settings: Settings) -> Iterator[Problem]:
    declared = {login.email for login in settings.logins}
    for index, team in enumerate(settings.teams):
        for email in team.emails:
            if email != email.lower() and email not in declared and ":" not in email:
                yield warning_problem(
                    team_location(index, team),
                    f"{email} has capitals, and to Kubernetes {email.lower()} is someone else.",
                    "Spell it as that user's `kubectl auth whoami` does.",
                )
