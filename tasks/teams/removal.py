"""Takes access and queue from a removed team. Prune does the rest, and deletes no data."""

from collections import defaultdict
from collections.abc import Iterator

from mlrack.component import Loss, Rules
from mlrack.kube.names import COMPONENT, KEEP
from mlrack.kube.objects import Obj, Ref, annotations, dig, labels, name_of, namespace_of
from mlrack.kube.ownership import is_ours
from mlrack.site import Site
from mlrack.tasks.common.edits import Edit, deleting, patching
from mlrack.tasks.kueue.lifecycle import GROUP, queue_users

from .profiles import NOBODY, OWNER_BINDING, goes_with_profile, live_profiles, owner_note
from .quotas import GPU_LIMIT
from .roles import FROM_ROSTER, RBAC, WHOLE_TEAM, memberships

_QUOTA = "team-quota"


class TeamRules(Rules):
    def loss(self, site: Site, ref: Ref) -> Loss | None:
        if ref.kind != "RoleBinding":
            return None
        origin = annotations(memberships(site).get(ref.namespace)).get(FROM_ROSTER)
        return Loss("roster" if origin == WHOLE_TEAM else "teams", f"the team {ref.namespace}")


def deployed_teams(site: Site) -> set[str]:
    refs = site.record.of("teams").objects
    return {ref.name for ref in refs if ref.kind in ("Namespace", "Profile")}


def removed_teams(site: Site) -> list[str]:
    return sorted(deployed_teams(site) - {team.name for team in site.settings.teams})


def revocations(site: Site) -> Iterator[Edit]:
    bindings = defaultdict(list)
    for binding in site.live.list(RBAC, "RoleBinding"):
        bindings[namespace_of(binding)].append(binding)
    profiles = live_profiles(site)
    quotas = site.live.list("v1", "ResourceQuota", fields=f"metadata.name={_QUOTA}")
    quota_in = {namespace_of(quota): quota for quota in filter(is_ours, quotas)}
    removed = removed_teams(site)
    for name in removed:
        for binding in bindings[name]:
            if labels(binding).get(COMPONENT) == "teams":
                yield deleting(site, binding, "the team was removed")
        if name in profiles and is_ours(profiles[name]):
            yield from _disown(site, profiles[name], bindings[name])
        others = [name_of(b) for b in bindings[name] if _granted_by_others(b)]
        if others:
            site.warn(
                f"The team {name} was removed, but these RoleBindings, which mlrack did not make, "
                f"still give access to its namespace: {', '.join(others)}. Delete them to revoke "
                "it. Until then its quota stays."
            )
        if (quota := quota_in.get(name)) and bool(others) != (KEEP in annotations(quota)):
            patch: Obj = {"metadata": {"annotations": {KEEP: "true" if others else None}}}
            if not dig(quota, "spec", "hard", GPU_LIMIT):  # Its queue was its limit.
                patch["spec"] = {"hard": {GPU_LIMIT: "0"}}
            note = "it stays while others have access" if others else "nobody has access now"
            yield patching(site, quota, patch, note)
    yield from _stop_queues(site, {f"team-{name}" for name in removed})


def _disown(site: Site, profile: Obj, bindings: list[Obj]) -> Iterator[Edit]:
    """Deleting the Profile would delete its namespace, and keeping it as it is would let in."""
    yield from owner_note(site, name_of(profile), NOBODY)
    if dig(profile, "spec", "owner", "name") != NOBODY:
        patch = {"spec": {"owner": {"name": NOBODY}}}
        yield patching(site, profile, patch, "it stays for its data, and loses its owner")
    for binding in bindings:
        users = {subject["name"] for subject in binding.get("subjects", [])}
        users.add(annotations(binding).get("user", NOBODY))
        if name_of(binding) == OWNER_BINDING and users != {NOBODY}:
            yield deleting(site, binding, "the team was removed")


def _granted_by_others(binding: Obj) -> bool:
    return not (is_ours(binding) or goes_with_profile(binding))


def _stop_queues(site: Site, names: set[str]) -> Iterator[Edit]:
    """Kueue lets go of a queue only once no job runs on it."""
    for queue in site.live.list(f"{GROUP}/v1beta2", "ClusterQueue"):
        if name_of(queue) in names and is_ours(queue):
            spared = not site.settings.disrupt_jobs and queue_users(site, Ref.of(queue))
            policy = "Hold" if spared else "HoldAndDrain"
            if dig(queue, "spec", "stopPolicy") not in (policy, "HoldAndDrain"):
                note = "it admits no more jobs" if spared else "its jobs are suspended"
                yield patching(site, queue, {"spec": {"stopPolicy": policy}}, note)
