"""Revoke a removed team's roles and stop its queue. Prune keeps the team's data and limits."""

from collections.abc import Iterator

from mlrack.component import JobKind, LifecycleRules, PruneLoss, Step
from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import Obj, Ref, annotations, dig, labels, name_of
from mlrack.kube.ownership import is_managed_by_mlrack
from mlrack.site import Site
from mlrack.tasks.common.apis import KUEUE_GROUP
from mlrack.tasks.common.edits import ObjectEdit, deletion_edit, merge_patch_edit
from mlrack.tasks.kueue.lifecycle import jobs_using_kueue_object

from .access import CheckAccessRevokedStep
from .kinds import job_kinds, jobs_needing_workload
from .people import bindings_by_namespace, removed_teams
from .profiles import NOBODY, OWNER_BINDING, live_profiles, owner_annotation_edit
from .roles import FROM_ROSTER, WHOLE_TEAM, membership_binding_by_team
from .supplies import is_team_object


class TeamRules(LifecycleRules):
    def kinds_of_jobs(self, site: Site) -> tuple[JobKind, ...]:
        return job_kinds(site)

    def jobs_needing(self, site: Site, component: str) -> list[Obj]:
        return jobs_needing_workload(site, component)

    def reasons_to_skip_rebuild(self, site: Site) -> list[str]:
        return ["the programs in `team_objects` are the site's own"]

    def loss_if_pruned(self, site: Site, ref: Ref) -> PruneLoss | None:
        if is_team_object(site, ref):
            return PruneLoss("team_objects", str(ref))
        if ref.kind != "RoleBinding":
            return None
        origin = annotations(membership_binding_by_team(site).get(ref.namespace)).get(FROM_ROSTER)
        return PruneLoss("roster" if origin == WHOLE_TEAM else "teams", f"the team {ref.namespace}")

    def steps_after_prune(self, site: Site) -> list[Step]:
        return [CheckAccessRevokedStep(site)]


def removed_team_revocation_edits(site: Site) -> Iterator[ObjectEdit]:
    profiles = live_profiles(site)
    for name in removed_teams(site):
        bindings = bindings_by_namespace(site).get(name, [])
        for binding in bindings:
            if labels(binding).get(COMPONENT) == "teams":
                yield deletion_edit(site, binding, "the team was removed")
        if name in profiles and is_managed_by_mlrack(profiles[name]):
            yield from _profile_owner_removal_edits(site, profiles[name], bindings)


def _profile_owner_removal_edits(
    site: Site, profile: Obj, bindings: list[Obj]
) -> Iterator[ObjectEdit]:
    """Yield the edits that take a removed team's Profile away from its owner.

    Deleting the Profile would delete its namespace, and leaving it unchanged would let the owner
    in.
    """
    yield from owner_annotation_edit(site, name_of(profile), NOBODY)
    if dig(profile, "spec", "owner", "name") != NOBODY:
        patch = {"spec": {"owner": {"name": NOBODY}}}
        yield merge_patch_edit(site, profile, patch, "it stays for its data, and loses its owner")
    for binding in bindings:
        users = {subject["name"] for subject in binding.get("subjects", [])}
        users.add(annotations(binding).get("user", NOBODY))
        if name_of(binding) == OWNER_BINDING and users != {NOBODY}:
            yield deletion_edit(site, binding, "the team was removed")


def removed_team_queue_stop_edits(site: Site) -> Iterator[ObjectEdit]:
    """Yield the edits that stop the removed teams' ClusterQueues.

    Kueue allows a queue's deletion only once no job runs on it.
    """
    names = {f"team-{name}" for name in removed_teams(site)}
    for queue in site.live.list(f"{KUEUE_GROUP}/v1beta2", "ClusterQueue"):
        if name_of(queue) in names and is_managed_by_mlrack(queue):
            jobs = jobs_using_kueue_object(site, Ref.of(queue))
            spared = jobs and not site.settings.disrupt_jobs
            policy = "Hold" if spared else "HoldAndDrain"
            if dig(queue, "spec", "stopPolicy") not in (policy, "HoldAndDrain"):
                note = "its jobs are suspended" if jobs and not spared else "it admits no more jobs"
                yield merge_patch_edit(site, queue, {"spec": {"stopPolicy": policy}}, note)
