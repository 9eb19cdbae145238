"""Add the rosters' teams and members to the setting `teams`."""

from collections.abc import Iterator
from typing import Any

from mlrack.errors import Problem, ProblemsError, short_list
from mlrack.settings.members import Contributor, Role
from mlrack.settings.model import Settings
from mlrack.settings.roster.rows import (
    ClassList,
    raise_if_problems,
    read_class_list,
    row_location,
)
from mlrack.settings.roster_model import Roster, RosterTeam, TeamOrigin
from mlrack.settings.teams import Team, TeamPolicy
from mlrack.settings.types import did_you_mean


def with_roster_members(settings: Settings) -> Settings:
    """Return the settings with the rosters' teams and members added to `teams`.

    The result does not depend on the order of the rows or of the rosters.
    """
    if not settings.roster:
        return settings
    merger, problems = _RosterMerger(settings), list[Problem]()
    for name, roster in settings.rosters:
        try:
            merger.add(name, roster)
        except ProblemsError as error:
            problems += error.problems
    if problems:
        raise ProblemsError(problems)
    merged = settings.model_copy(update={"teams": merger.teams()})
    # model_copy marks `teams` as set, which would hide that a site has lost that setting.
    merged.model_fields_set.intersection_update(settings.model_fields_set)
    merged._roster_problems = tuple(merger.problems)
    return merged


def roster_problems(settings: Settings) -> Iterator[Problem]:
    """Yield the rosters' warnings, and the errors that stop a deploy but no other command."""
    yield from settings._roster_problems


class _RosterMerger:
    def __init__(self, settings: Settings) -> None:
        self.problems: list[Problem] = []
        self._settings = settings
        self._declared = {team.name: team for team in settings.teams}
        self._from_rosters: dict[str, RosterTeam] = {}
        known = [login.email for login in settings.logins]
        known += (tutor.email for roster in settings.roster or () for tutor in roster.tutors)
        known += (member for team in settings.teams for member in team.emails)
        self._spelling = {member.lower(): member for member in known}

    def teams(self) -> list[Team]:
        """Return the declared teams in their order, and then the others by name."""
        made = sorted(self._from_rosters.keys() - self._declared)
        declared = (self._from_rosters.get(team.name, team) for team in self._settings.teams)
        return [*declared, *(self._from_rosters[name] for name in made)]

    def add(self, name: str, roster: Roster) -> None:
        class_list = read_class_list(name, roster, self._declared)
        self.problems += class_list.problems
        policy = self._policy_of(roster)
        raise_if_problems(name, list(self._check_team_names(name, class_list, policy is not None)))
        tutors = {tutor.email: tutor.role for tutor in roster.tutors}
        staff = frozenset({*tutors, *(self._spelling.get(m, m) for m in class_list.staff)})
        groups = {row.team: row.group for row in sorted(class_list.rows, key=lambda r: r.group)}
        for team_name, roles in self._roles_by_team(name, class_list).items():
            declared = self._declared.get(team_name)
            team = declared or Team(name=team_name, **policy or {})
            listed = team.roles
            added = [
                Contributor(email=member, role=role)
                for member, role in sorted((roles | tutors).items())
                if member not in listed
            ]
            fields: dict[str, Any] = {**dict(team), "contributors": [*team.contributors, *added]}
            origin = TeamOrigin(name, groups[team_name], staff, is_declared=bool(declared))
            self._from_rosters[team_name] = RosterTeam.model_construct(**fields, origin=origin)

    def _policy_of(self, roster: Roster) -> dict[str, Any] | None:
        """Return the quota and policies of the roster's own teams, or None if it may make none."""
        own = roster.model_dump(include=set(TeamPolicy.model_fields), exclude_unset=True)
        if (defaults := self._settings.roster_defaults) is None:
            return own or None
        return defaults.model_dump(exclude_unset=True) | own

    def _check_team_names(
        self, name: str, class_list: ClassList, may_make_teams: bool
    ) -> Iterator[Problem]:
        first_rows: dict[str, int] = {}
        for row in class_list.rows:
            first_rows.setdefault(row.team, row.number)
        if shared := [team for team in first_rows if team in self._from_rosters]:
            other = self._from_rosters[shared[0]].origin.roster
            yield Problem(
                name,
                f"It has teams of the same name as {other}, so the two classes would share them: "
                f"{short_list(shared)}.",
                'Give the newer roster a prefix for its teams, such as `"prefix": "ml"`.',
            )
        if not may_make_teams and (new := [t for t in first_rows if t not in self._declared]):
            first, *others = new
            nor = f", nor {short_list(others)}" if others else ""
            hint = did_you_mean(first, list(self._declared)[:50]) if self._declared else ""
            remedy = "To have such teams made, set `roster_defaults`, or give the roster a `quota`."
            yield Problem(
                row_location(name, first_rows[first]),
                f"{first!r} is not in `teams`{nor}.",
                f"{hint} {remedy}".lstrip(),
            )

    def _roles_by_team(self, name: str, class_list: ClassList) -> dict[str, dict[str, Role]]:
        """Return each member's role by team, and refuse a member who has two roles in one team."""
        roles: dict[str, dict[str, Role]] = {}
        first_rows, problems = dict[tuple[str, str], int](), list[Problem]()
        # A row without a role agrees with any other, so those rows come last.
        for row in sorted(class_list.rows, key=lambda row: row.role is None):
            if row.team not in roles:
                roles[row.team] = (
                    self._declared[row.team].roles if row.team in self._declared else {}
                )
            member, given = self._spelling.get(row.member, row.member), roles[row.team]
            if member not in given:
                given[member] = row.role or "edit"
                first_rows[row.team, member] = row.number
            elif row.role not in (None, given[member]):
                first = first_rows.get((row.team, member))
                place = f"row {first}" if first else "`teams`"
                cause = f"{member} is {row.role} here, and {given[member]} in {place}."
                remedy = "Give each member one role in a team."
                problems.append(Problem(row_location(name, row.number), cause, remedy))
        raise_if_problems(name, problems)
        return roles
