"""Who may do what in a team's namespace, and what every member may read of the cluster."""

from mlrack.kube.names import COMPONENT
from mlrack.kube.objects import Obj, name_of
from mlrack.settings.members import Role, Subject, subject_of
from mlrack.settings.roster import RosterTeam
from mlrack.settings.teams import Team
from mlrack.site import Site
from mlrack.stack import kubeflow

RBAC = "rbac.authorization.k8s.io/v1"
#: With a team's name: the ClusterRoleBinding of all its members. No owner can edit that one.
MEMBERSHIP = "mlrack-team-"
#: Annotation on it: what the roster gives, the whole team or members.
FROM_ROSTER = "mlrack/roster"
WHOLE_TEAM = "team"


def roles(site: Site) -> list[Obj]:
    on_kubeflow, teams = kubeflow.teams_are_profiles(site), []
    for team in site.settings.teams:
        admins, editors, viewers = (_having(team, role) for role in ("admin", "edit", "view"))
        general = {} if on_kubeflow else {"admin": admins, "edit": editors, "view": viewers}
        training = {"mlrack-training-edit": admins + editors, "mlrack-training-view": viewers}
        origin = WHOLE_TEAM if isinstance(team, RosterTeam) else "members"
        marks = {FROM_ROSTER: origin} if site.settings.roster else None
        teams.append((team.name, general | training, admins + editors + viewers, marks))
    values = {"teams": teams, "membership": MEMBERSHIP, "aggregated": site.enabled("kubeflow")}
    return site.render("teams/roles.yaml.j2", **values)


def memberships(site: Site) -> dict[str, Obj]:
    """As they are deployed, by team."""
    found = site.live.list(RBAC, "ClusterRoleBinding", labels=f"{COMPONENT}=teams")
    return site.live.once(
        ("memberships",), lambda: {name_of(each).removeprefix(MEMBERSHIP): each for each in found}
    )


def subjects(binding: Obj) -> set[Subject]:
    return {Subject(each["kind"], each["name"]) for each in binding.get("subjects") or []}


def _having(team: Team, role: Role) -> list[Subject]:
    return [subject_of(member) for member, own in team.roles.items() if own == role]
