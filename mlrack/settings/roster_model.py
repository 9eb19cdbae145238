"""Define the settings of the rosters, and what a team remembers of its roster."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from mlrack.errors import Problem
from mlrack.settings.members import Contributor
from mlrack.settings.teams import Team, TeamName, TeamPolicy
from mlrack.settings.types import CommaSeparated, DottedName, Name, SettingsModel

_Text = Annotated[str, Field(min_length=1)]


class RosterColumns(SettingsModel):
    team: _Text | None = None
    """The heading of the column with each person's groups."""
    email: _Text | None = None
    """The heading of the column with each person's email address."""
    user: _Text | None = None
    """The heading of the column with each person's user name. It is read in place of the email."""
    role: _Text | None = None
    """The heading of the column with each person's role."""
    status: _Text | None = None
    """The heading of the column that marks people as suspended or dropped."""


class _RosterFile(SettingsModel):
    file: Path
    """The class list, in CSV."""
    prefix: Annotated[Name, Field(max_length=20)] | None = None
    """The start of its teams' names. With `"ml"`, the group `Lab 1` is the team `ml-lab-1`."""
    tutors: list[Contributor] = Field(default_factory=list)
    """People who are in every team of this roster, written like `teams[].contributors`."""
    team: TeamName | None = None
    """One team for everyone in the file. The file then needs no column of groups."""
    ungrouped: TeamName | None = None
    """The team for people who are in no group. By default they get no access."""
    team_names: dict[str, TeamName | None] = Field(default_factory=dict)
    """Your own name for a group's team, as in `{"第1班": "class-1"}`. A group that is mapped to
    `None` gets no team."""
    group_separator: _Text | None = None
    """What stands between several groups in one cell, such as `","`. With `None`, a cell is always
    one group. If the key is left out, the rest of the file decides."""
    columns: RosterColumns = Field(default_factory=RosterColumns)
    """The [headings](class-lists.md#columns) that mlrack does not recognise by itself. A column
    that is mapped to `None` is not read."""
    roles: dict[str, Literal["owner", "admin", "edit", "view"] | None] = Field(default_factory=dict)
    """The [role](class-lists.md#roles) that a word in the file stands for, as in
    `{"Designer": "view"}`. `None` means no access."""
    statuses: dict[str, bool] = Field(default_factory=dict)
    """Whether people with a [status](class-lists.md#columns) get access, as in
    `{"Pending": True, "Completed": False}`."""
    email_domain: DottedName | None = None
    """A domain that turns user names into email addresses, such as `"example.com"`."""


class Roster(TeamPolicy, _RosterFile):
    """One class list, how it is read, and the quota and policies of the teams that it makes."""


def _as_list_of_tables(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [value]
    return [{"file": entry} if isinstance(entry, str | Path) else entry for entry in entries]


class RosterSettings(SettingsModel):
    manual_heading: ClassVar[str] = "Class lists"

    roster: Annotated[list[Roster], BeforeValidator(_as_list_of_tables)] | None = None
    """[Class lists](class-lists.md), whose groups and members are added to `teams`. Write one path,
    one table, or a list of either. A table's quota and policies replace those of `roster_defaults`
    key by key."""

    roster_defaults: TeamPolicy | None = None
    """The quota and policies of the teams that only a roster names. A roster makes no team of its
    own unless it has a quota or a policy, or this is set."""

    drop_members: bool | Annotated[list[str], CommaSeparated] = Field(
        False, union_mode="left_to_right"
    )
    """Go ahead although a roster is empty or [drops most of a class](leaving.md#a-new-class). Give
    it for one run, as `true` or as the names of the files that it is meant for."""

    #: What `with_roster_members` has found in the rosters, so that no file is parsed twice.
    _roster_problems: tuple[Problem, ...] = ()

    @property
    def rosters(self) -> list[tuple[str, Roster]]:
        """Return each roster with its name: the file's name, or its path if another shares that."""
        uses = Counter(roster.file.name for roster in self.roster or ())
        return [
            (roster.file.name if uses[roster.file.name] == 1 else str(roster.file), roster)
            for roster in self.roster or ()
        ]


class TeamOrigin(NamedTuple):
    """Where a team's members, and perhaps the team itself, come from."""

    #: The name of the roster that lists the team, or "" if none does.
    roster: str = ""
    #: The team's group, as the file spells it.
    group: str = ""
    #: The roster's tutors and teachers. They may stay on when the class changes.
    staff: frozenset[str] = frozenset()
    #: Whether the setting `teams` lists the team, and so gives its quota and policies.
    is_declared: bool = True


class RosterTeam(Team):
    """A team that a roster names."""

    origin: TeamOrigin


def origin_of(team: Team) -> TeamOrigin:
    return team.origin if isinstance(team, RosterTeam) else TeamOrigin()


def team_location(index: int, team: Team) -> str:
    """Return where the team is written, as the subject of a problem."""
    origin = origin_of(team)
    return (
        f"teams[{index}] ({team.name})" if origin.is_declared else f"{origin.roster} ({team.name})"
    )
