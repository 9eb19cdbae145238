"""Find the columns of a roster that are not read, although they may say who gets what access."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from mlrack.errors import Problem, short_list, warning_problem
from mlrack.settings.roster.cells import ADDRESS, has_no_roles, role_word
from mlrack.settings.roster.table import CsvRow, RosterTable
from mlrack.settings.roster.vocabulary import (
    DROPPED,
    INACTIVE,
    ROLE_HEADING,
    ROLES,
    STATUS_HEADINGS,
    lowercase_alphanumerics,
)
from mlrack.settings.roster_model import Roster

_MOST_ROLES = 8
_NAME_THE_ROLES = (
    'Give the roster `"columns": {"role": "HEADING"}`, or None in place of the heading if there '
    "is no column of roles."
)


def unread_column_problems(
    name: str, roster: Roster, table: RosterTable, rows: list[CsvRow]
) -> Iterator[Problem]:
    """Yield the problems of the unread columns in `rows`, the rows of the people who get access.

    An error stops a deploy, before anyone gets more access than the file means them to have.
    """
    unread, mapped = defaultdict[int, list[str]](list), roster.columns.model_fields_set
    for line in rows:
        for index, cell in table.ignored_cells(line.cells).items():
            unread[index].append(cell)

    def headings(is_suspect: Callable[[str, list[str]], bool]) -> str:
        columns = ((table.header.cells[index], unread[index]) for index in sorted(unread))
        return short_list(repr(head[:40]) for head, cells in columns if is_suspect(head, cells))

    if "role" not in (*table.columns, *mapped):
        cause = "No column is headed `role`, so every member"
        if found := headings(lambda heading, cells: _holds_roles(heading, cells, len(rows))):
            cause += f" could edit, although these columns seem to hold roles: {found}."
            yield Problem(name, cause, _NAME_THE_ROLES)
        elif found := headings(_may_hold_roles):
            cause += f" may edit. These columns are not read: {found}."
            yield warning_problem(name, cause, _NAME_THE_ROLES)
    if "status" not in mapped and (found := headings(_marks_leavers)):
        yield Problem(
            name,
            "People who are marked as dropped or the like would get access, since these "
            f"columns are not read: {found}.",
            'Give the roster `"columns": {"status": "HEADING"}`, or None in place of the '
            "heading if that is meant.",
        )
    if not mapped & {"email", "user"} and (found := headings(_holds_addresses)):
        yield warning_problem(
            name,
            f"The addresses in these columns get no access: {found}.",
            "Give each member a row of their own, and delete those columns.",
        )


def _holds_roles(heading: str, cells: list[str], row_count: int) -> bool:
    """Return whether the column seems to hold roles, of which some may be less than an editor's."""
    roles = [ROLES.get(role_word(cell)) for cell in cells]
    editors = sum(role in ("admin", "edit") for role in roles)
    mostly_roles = 2 * editors >= row_count and not has_no_roles(heading)
    has_role_heading = bool(ROLE_HEADING.search(lowercase_alphanumerics(heading)))
    return editors < len(cells) and (has_role_heading or mostly_roles)


def _may_hold_roles(heading: str, cells: list[str]) -> bool:
    # Grades, dates and ID numbers have digits, and a gradebook writes "-" for no grade.
    values = set(cells) - {"-"}
    has_digits = any(map(str.isdigit, "".join([heading, *values])))
    return not (has_no_roles(heading) or has_digits) and 0 < len(values) <= _MOST_ROLES


def _marks_leavers(heading: str, cells: list[str]) -> bool:
    words = INACTIVE if lowercase_alphanumerics(heading) in STATUS_HEADINGS else DROPPED
    return not words.isdisjoint(map(lowercase_alphanumerics, cells))


def _holds_addresses(heading: str, cells: list[str]) -> bool:
    return any(map(ADDRESS.fullmatch, cells))
