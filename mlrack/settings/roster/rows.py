"""Read a roster's rows, and say who is left out and what is not read."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from mlrack.errors import MlrackError, Problem, ProblemsError, short_list, warning_problem
from mlrack.settings.members import Role
from mlrack.settings.roster.cells import (
    is_test_account,
    parse_enrolment,
    parse_member,
    validate_cell_text,
)
from mlrack.settings.roster.groups import GroupReader
from mlrack.settings.roster.table import MAX_ROWS, CsvRow, RosterTable, read_table
from mlrack.settings.roster.unread_columns import unread_column_problems
from mlrack.settings.roster_model import Roster

_BAD_ROWS_SHOWN = 20
_FILL_IN = (
    "Fill in every row: a merged cell counts for one. If these people are in no group, give the "
    'roster `"ungrouped": None`, or a team for them.'
)


class RosterRow(NamedTuple):
    """One member of one team. A row of the file that names several groups gives several."""

    #: The row's number, as a spreadsheet shows it.
    number: int
    team: str
    #: The team's group, as the file spells it.
    group: str
    member: str
    role: Role | None


@dataclass
class ClassList:
    """What a roster's file says."""

    rows: list[RosterRow] = field(default_factory=list)
    #: The members whose role is that of a teacher or an assistant.
    staff: set[str] = field(default_factory=set)
    #: These leave the list readable, although an error among them stops a deploy.
    problems: list[Problem] = field(default_factory=list)


def read_class_list(name: str, roster: Roster, declared: Collection[str]) -> ClassList:
    """Return what the roster's file says, or raise ProblemsError if it or any row is invalid.

    `name` stands for the roster in messages, and `declared` has the names in the setting `teams`.
    """
    try:
        table = read_table(roster)
    except MlrackError as error:
        problem = Problem(f"roster ({roster.file})", error.cause, error.remedy)
        raise ProblemsError([problem]) from None
    return _ClassListReader(name, roster, table, declared).read() if table else ClassList()


def row_location(roster_name: str, number: int) -> str:
    return f"{roster_name}, row {number}"


def raise_if_problems(roster_name: str, problems: list[Problem]) -> None:
    if (more := len(problems) - _BAD_ROWS_SHOWN) > 0:
        problems[_BAD_ROWS_SHOWN:] = [Problem(roster_name, f"{more} more rows are wrong.", "")]
    if problems:
        raise ProblemsError(problems)


class _ClassListReader:
    def __init__(
        self, name: str, roster: Roster, table: RosterTable, declared: Collection[str]
    ) -> None:
        self._name, self._roster, self._table = name, roster, table
        self._groups = GroupReader(roster, table, declared)
        self._found = ClassList()
        self._has_seen_person = False
        self._admitted_rows: list[CsvRow] = []
        self._skipped_rows: list[int] = []
        self._ungrouped: list[str] = []
        self._excluded: list[str] = []
        self._needs_team_in_every_row = "ungrouped" not in roster.model_fields_set and (
            table.is_handwritten or _look_merged(table.team_cells)
        )

    def read(self) -> ClassList:
        table, problems = self._table, dict[tuple[str, str], list[int]]()
        for line in (*table.title, table.header, *table.rows):
            try:
                table.check_quotes(line)
                if line.number < table.header.number:
                    table.check_row_above_header(line)
                elif line is not table.header and not self._skips(line):
                    self._read_row(line)
            except MlrackError as error:
                problems.setdefault((error.cause, error.remedy), []).append(line.number)
            if len(self._found.rows) > MAX_ROWS:
                cause = f"Its groups have more than {MAX_ROWS:,} members in all."
                raise ProblemsError([Problem(self._name, cause, "Shorten it.")])
        raise_if_problems(
            self._name,
            [
                Problem(row_location(self._name, first), cause + _same_in(others), remedy)
                for (cause, remedy), (first, *others) in problems.items()
            ],
        )
        self._found.problems = [
            *self._left_out_warnings(),
            *self._lookalike_errors(),
            *unread_column_problems(self._name, self._roster, table, self._admitted_rows),
        ]
        return self._found

    def _skips(self, line: CsvRow) -> bool:
        """Return whether the row is about no person, and note it if its purpose is unknown."""
        table = self._table
        if table.is_gradebook_row(line) or is_test_account(table, line):
            return True
        # A gradebook in another language has its extra rows here, between header and people.
        if not (self._has_seen_person or table.is_handwritten) and table.names_nobody(line):
            self._skipped_rows.append(line.number)
            return True
        return False

    def _read_row(self, line: CsvRow) -> None:
        roster, table = self._roster, self._table
        self._has_seen_person = True
        table.check_cell_count(line)
        teams = self._teams_of_row(line)
        member, enrolment = parse_member(roster, table, line), parse_enrolment(roster, table, line)
        if enrolment.excluded_as:
            self._excluded.append(f"{member} ({enrolment.excluded_as})")
            return
        if teams:
            self._admitted_rows.append(line)
        else:
            self._ungrouped.append(member)
        if enrolment.is_staff:
            self._found.staff.add(member)
        self._found.rows += (
            RosterRow(line.number, team, group, member, enrolment.role)
            for team, group in teams.items()
        )

    def _teams_of_row(self, line: CsvRow) -> dict[str, str]:
        """Return the teams that the row puts its member into, each with its group."""
        roster = self._roster
        if roster.team:
            return {roster.team: ""}
        cell = validate_cell_text(self._table.cells_by_column(line.cells)["team"])
        if not cell and self._needs_team_in_every_row:
            raise MlrackError("It names no team.", _FILL_IN)
        teams = {} if self._groups.is_blank(cell) else self._groups.groups_by_team(cell)
        return teams or ({roster.ungrouped: ""} if roster.ungrouped else {})

    def _left_out_warnings(self) -> Iterator[Problem]:
        placed = {row.member for row in self._found.rows}
        placed.update(tutor.email.lower() for tutor in self._roster.tutors)
        if ungrouped := [member for member in self._ungrouped if member not in placed]:
            yield warning_problem(
                self._name,
                f"These people are in no group, and get no access: {short_list(ungrouped, 10)}.",
                "Put them into a group, or set the roster's `tutors` or `ungrouped`.",
            )
        if self._excluded:
            yield warning_problem(
                self._name,
                f"These people get no access: {short_list(self._excluded, 10)}.",
                "If they should, correct the file, or the roster's `roles` or `statuses`.",
            )
        if self._skipped_rows:
            yield warning_problem(
                self._name,
                f"These rows name nobody, and are skipped: {short_list(self._skipped_rows, 10)}.",
                "If one is a person's row, fill in their email or user name.",
            )
        for spellings in self._groups.merged_spellings():
            yield warning_problem(
                self._name,
                f"These groups are one team: {short_list(map(repr, spellings))}.",
                "If they are different groups, rename one of them.",
            )

    def _lookalike_errors(self) -> Iterator[Problem]:
        """Yield an error for groups that differ only in punctuation, as one is probably a slip."""
        for groups in self._groups.lookalike_groups():
            yield Problem(
                self._name,
                f"These groups look alike, but get a team each: {short_list(map(repr, groups))}.",
                "If they are one group, spell it one way. If not, name their teams in the "
                "roster's `team_names`.",
            )


def _look_merged(team_cells: list[str]) -> bool:
    """Return whether each team is named once, above empty cells, as merged cells are saved."""
    named = list(filter(None, team_cells))
    blocks = sum(bool(cell and not below) for cell, below in pairwise(team_cells))
    return blocks > 1 and bool(team_cells[0]) and len(set(named)) == len(named)


def _same_in(numbers: list[int]) -> str:
    return f" The same holds for these rows: {short_list(numbers, 10)}." if numbers else ""
