"""Reads a class list as a spreadsheet saves it, and adds its members to the teams."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from mlrack.errors import MlrackError, Problem, ProblemsError, explained
from mlrack.settings.members import Contributor, Role, check_member, subject_of
from mlrack.settings.teams import Team, TeamName, TeamSettings
from mlrack.settings.types import suggest
from mlrack.yamlfile import PATH_REMEDY

MAX_ROWS, MAX_BYTES = 10_000, 8 * 2**20
_TITLE_ROWS, _BAD_ROWS_SHOWN = 50, 20
#: By column, the headings that it may have, without spaces and marks.
_HEADINGS = {
    "team": ("team", "teamname", "teams"),
    "email": ("email", "emailaddress", "mail", "emails"),
    "user": ("user", "username", "member"),
    "role": ("role", "roles"),
}
_ROLES: dict[str, Role] = {"owner": "admin", "admin": "admin", "edit": "edit", "editor": "edit"}
_ROLES |= {"view": "view", "viewer": "view"}
# What copying from a web page leaves, and nobody sees.
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff]")
_SAVE = 'Save it as "CSV UTF-8".'

S = TypeVar("S", bound=TeamSettings)


class Row(NamedTuple):
    #: As a spreadsheet counts them.
    number: int
    team: str
    member: str
    role: Role | None


class RosterTeam(Team):
    """One that only the roster names."""


def read_roster(path: Path) -> list[Row]:
    """Raises ProblemsError."""
    rows, problems = list[Row](), list[Problem]()
    names: TypeAdapter[str] = TypeAdapter(TeamName)
    try:
        for number, cells in _records(_text(path)):
            if len(rows) + len(problems) == MAX_ROWS:
                raise MlrackError(f"It has more than {MAX_ROWS:,} members.", "Shorten it.")
            try:
                rows.append(Row(number, _team(cells, names), _member(cells), _role(cells)))
            except MlrackError as error:
                problems.append(Problem(_place(path, number), error.cause, error.remedy))
    except MlrackError as error:
        raise ProblemsError([Problem(f"roster ({path})", error.cause, error.remedy)]) from None
    _refuse(path, problems)
    return rows


def with_roster(settings: S) -> S:
    """The order of the rows makes no difference."""
    if settings.roster is None:
        return settings
    declared, defaults = {team.name: team for team in settings.teams}, settings.roster_defaults
    known = [login.email for login in settings.logins]
    spelling = {m.lower(): m for m in (*known, *(m for t in settings.teams for m in t.emails))}
    given = {(t.name, member): role for t in settings.teams for member, role in t.roles.items()}
    places = dict.fromkeys(given, "`teams`")
    added, problems = defaultdict[str, dict[str, Role]](dict), []
    # A row without a role agrees with any other.
    for row in sorted(read_roster(settings.roster), key=lambda row: row.role is None):
        member = spelling.get(row.member, row.member)
        key, place = (row.team, member), _place(settings.roster, row.number)
        if row.team not in declared and defaults is None:
            hint = suggest(row.team, list(declared)[:50]) if declared else ""
            remedy = f"{hint} Or set `roster_defaults`, to have such teams made."
            problems.append(Problem(place, f"{row.team!r} is not in `teams`.", remedy.strip()))
        elif key not in given:
            added[row.team][member] = given[key] = row.role or "edit"
            places[key] = f"row {row.number}"
        elif row.role not in (None, given[key]):
            cause = f"{member} is {row.role} here, and {given[key]} in {places[key]}."
            problems.append(Problem(place, cause, "Give each member one role in a team."))
    _refuse(settings.roster, problems)
    terms = defaults.model_dump(exclude_unset=True) if defaults else {}
    made = [RosterTeam(name=name, **terms) for name in sorted(added.keys() - declared)]
    teams = [_joined(team, added[team.name]) for team in (*settings.teams, *made)]
    merged = settings.model_copy(update={"teams": teams})
    # Or a site that has lost its `teams` would seem to have given them.
    merged.model_fields_set.intersection_update(settings.model_fields_set)
    return merged


def _joined(team: Team, roles: dict[str, Role]) -> Team:
    new = (Contributor(email=member, role=roles[member]) for member in sorted(roles))
    return team.model_copy(update={"contributors": [*team.contributors, *new]})


def _place(path: Path, number: int) -> str:
    return f"{path.name}, row {number}"


def _refuse(path: Path, problems: list[Problem]) -> None:
    if (more := len(problems) - _BAD_ROWS_SHOWN) > 0:
        problems[_BAD_ROWS_SHOWN:] = [Problem(path.name, f"{more} more rows are wrong.", "")]
    if problems:
        raise ProblemsError(problems)


def _text(path: Path) -> str:
    with explained("Cannot read it", PATH_REMEDY), path.expanduser().open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise MlrackError(f"It is larger than {MAX_BYTES >> 20} MiB.", "Drop other columns.")
    if b"\0" in content:
        raise MlrackError("It is a workbook or UTF-16, and not text in UTF-8.", _SAVE)
    # Only the columns that we read must be UTF-8: a column of people's names often is not.
    return unicodedata.normalize("NFKC", content.decode("utf-8-sig", errors="replace"))


def _records(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows under the header. Its separator is the one that makes a header of some row."""
    for separator in ",;\t|":
        rows = _rows(text, separator)
        for _, header in islice(rows, _TITLE_ROWS):
            if columns := _columns(header):
                yield from ((n, _cells(n, row, columns)) for n, row in rows if row != header)
                return
    if re.search(r"\w", text):
        remedy = "Give it a header such as `team,email,role`."
        raise MlrackError("No row has the headings `team`, and `email` or `user`.", remedy)


def _cells(number: int, row: list[str], columns: dict[str, int]) -> dict[str, str]:
    unread = (cell.lower() for index, cell in enumerate(row) if index not in columns.values())
    if "role" not in columns and any(_ROLES.get(cell) == "view" for cell in unread):
        # Or its viewers would silently become editors.
        raise MlrackError(
            f"Row {number} has a role, and no column is headed `role`.", "Head it so."
        )
    return {name: "".join(row[index : index + 1]) for name, index in columns.items()}


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            cells = [_INVISIBLE.sub("", cell).strip() for cell in row]
            if any(cells):
                yield number, cells
    except csv.Error:
        raise MlrackError(f"Row {number + 1} has no end.", "Close its quotes.") from None


def _columns(header: list[str]) -> dict[str, int]:
    words = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    found = {name: [i for i, w in enumerate(words) if w in _HEADINGS[name]] for name in _HEADINGS}
    if not found["team"] or not (found["email"] or found["user"]):
        return {}
    if twice := next((name for name in found if len(found[name]) > 1), None):
        raise MlrackError(f"Two columns are headed `{twice}`.", "Rename one of them.")
    return {name: indexes[0] for name, indexes in found.items() if indexes}


def _readable(text: str) -> str:
    if "\ufffd" in text:
        raise MlrackError("It has a letter that is not in UTF-8.", _SAVE)
    if "\n" in text or "\r" in text:
        raise MlrackError("A cell runs over several lines.", "Close its quotes, or split it.")
    return text


def _team(cells: dict[str, str], names: TypeAdapter[str]) -> str:
    if not (text := _readable(cells["team"])):
        raise MlrackError("It names no team.", "Fill in every row: a merged cell counts for one.")
    try:
        return names.validate_python(re.sub(r"[\s_]+", "-", text.lower()))
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise MlrackError(f"Its team {cause[-300:]}.", "Correct or delete the row.") from None


def _member(cells: dict[str, str]) -> str:
    """A list that has both columns goes by the email."""
    text = _readable(cells.get("email") or cells.get("user") or "")
    if not text:
        raise MlrackError("It names no member.", "Correct or delete the row.")
    if prefixed := re.fullmatch(r"(user|group) ?: *(.*)", text, re.IGNORECASE):
        text = f"{prefixed[1].lower()}:{prefixed[2]}"
    elif "@" in text:
        text = text.lower().removesuffix(">").rpartition("<")[2].removeprefix("mailto:")
    elif "email" not in cells:
        text = f"user:{text}"
    try:
        if subject_of(text).name == text and re.search(r"""[,;:<>"()]|\.$""", text):
            raise ValueError("it is not one email address")
        return check_member(text)
    except ValueError as error:
        raise MlrackError(f"{text[:80]!r}: {error}.", "Correct or delete the row.") from None


def _role(cells: dict[str, str]) -> Role | None:
    if (word := _readable(cells.get("role", "")).lower()) and word not in _ROLES:
        raise MlrackError(f"There is no role {word[:80]!r}.", "Write owner, edit or view.")
    return _ROLES.get(word)
