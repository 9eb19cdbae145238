"""Refuse to give a team's data to an entirely new set of members, unless `hand_over` allows it."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase

from mlrack.backup.pipelines import MYSQL, is_multi_user, volume_claim_of
from mlrack.errors import Problem, short_list
from mlrack.kube.heads import read_objects_metadata
from mlrack.kube.objects import Obj, Ref, annotations, dig, is_deleted, name_of
from mlrack.kube.occupants import NamespaceAndCrdContents
from mlrack.kube.prune import holds_user_data
from mlrack.settings.roster_model import origin_of
from mlrack.site import Site

from .people import UNRECORDED, recorded_membership, roles_by_member_hash, staff_hashes
from .profiles import live_profiles

#: An annotation on the claim of Pipelines' database: the purged teams whose runs it may hold.
PURGED_TEAMS = "mlrack/purged-teams"
_RUNS = "Pipelines may have runs and artifacts under its name"
#: Up to this many people may be a team's tutors, however few its students are.
_FEW_TUTORS = 3
#: A class counts as replaced if this many of its members leave for each one who stays.
_LEAVERS_PER_REPEATER = 3


def check_no_data_goes_to_new_members(site: Site) -> Iterator[Problem]:
    patterns = site.settings.hand_over
    teams = [
        t for t in teams_with_all_new_members(site) if not any(fnmatchcase(t, p) for p in patterns)
    ]
    if left := _leftover_data_by_team(site, teams) if teams else {}:
        reasons = [f"{team} ({reason})" for team, reason in left.items()]
        names = ",".join(left) if len(left) <= 5 else "TEAM,..."
        yield Problem(
            "hand_over",
            f"The people of these teams are new, and would get what others left: "
            f"{short_list(reasons, 5)}.",
            "Give each a new name, or delete what is left with `mlrack team purge TEAM...`, "
            f"or run once with `--data hand_over={names}` if they are to have it.",
        )


def teams_with_all_new_members(site: Site) -> list[str]:
    """Return the listed teams that have none of their earlier members.

    A roster's tutors and teachers do not count as earlier members. A file need not say who they
    are, so with a roster the same holds for a few people who stay on in several teams. It also
    holds for the few students who repeat a course.
    """
    members = {team.name: roles_by_member_hash(team) for team in site.settings.teams}
    teams_of = Counter(member for each in members.values() for member in each)
    found = []
    for team in site.settings.teams:
        people = recorded_membership(site, team.name) or (
            _has_data_from_deleted_team(site, team.name) and UNRECORDED
        )
        roles = members[team.name]
        had, has = {*people.members, *people.last} if people else set(), set(roles)
        staff = staff_hashes(team) if had & has else set()
        had, has = had - staff, has - staff
        stay, leave = had & has, had - has
        only_tutors = (
            site.settings.roster
            and len(leave) > 1
            and len(stay) <= max(len(leave), _FEW_TUTORS)
            and all(teams_of[member] > 1 for member in stay)
        )
        only_repeaters = (
            not origin_of(team).is_declared
            and len(leave) >= _LEAVERS_PER_REPEATER * len(stay)
            and all(roles[member] != "admin" for member in stay)
        )
        if had and has - had and (not stay or only_tutors or only_repeaters):
            found.append(team.name)
    return found


def purged_teams(site: Site) -> list[str]:
    return annotations(volume_claim_of(site, MYSQL)).get(PURGED_TEAMS, "").split()


def shared_volume_by_namespace(site: Site) -> dict[str, Obj]:
    """Return, by namespace, the volume that a deploy would bind to a new shared claim there."""

    def index() -> dict[str, Obj]:
        share = site.settings.shared_storage
        return {
            volume["spec"]["claimRef"]["namespace"]: volume
            for volume in (site.live.list("v1", "PersistentVolume") if share else [])
            if share and dig(volume, "spec", "claimRef", "name") == share.claim_name
        }

    return site.live.compute_once(("shared volumes",), index)


def _has_data_from_deleted_team(site: Site, name: str) -> bool:
    """Return whether a team of this name has left data behind, although its namespace has gone."""
    if name in site.namespaces:
        return False
    return name in shared_volume_by_namespace(site) or name in purged_teams(site)


def _leftover_data_by_team(site: Site, teams: list[str]) -> dict[str, str]:
    namespaces, names = site.namespaces, set(teams)
    inside = (ref for ref in site.record.refs() if ref.namespace in names)
    ours = {
        ref: obj
        for ref, obj in read_objects_metadata(site.cluster, inside).items()
        if not holds_user_data(obj)
    }
    homes = [namespaces[name] for name in teams if name in namespaces]
    occupants = NamespaceAndCrdContents(site.cluster, ours | {Ref.of(home): home for home in homes})
    left = {
        name_of(home): occupants.reason_not_to_delete(home)
        for home in homes
        if not is_deleted(home)
    }
    with_runs = {*live_profiles(site), *purged_teams(site)} if is_multi_user(site) else set()
    for name in teams:
        if not left.get(name) and (volume := shared_volume_by_namespace(site).get(name)):
            left[name] = f"{Ref.of(volume)} has its files"
        elif not left.get(name) and name in with_runs:
            left[name] = _RUNS
    return {name: reason for name, reason in left.items() if reason}
