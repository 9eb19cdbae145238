"""Read the member and the role in one row of a roster."""

import re
import unicodedata
from typing import NamedTuple

from mlrack.errors import MlrackError
from mlrack.settings.members import Role, validate_member_name
from mlrack.settings.roster.table import CORRECT, SAVE, CsvRow, RosterTable, plain_text
from mlrack.settings.roster.vocabulary import (
    ACTIVE,
    INACTIVE,
    NOT_A_ROLE_HEADING,
    NOT_AN_EDITOR,
    ROLES,
    STAFF,
    SURNAMES,
    lowercase_alphanumerics,
)
from mlrack.settings.roster_model import Roster

ADDRESS = re.compile(r"""(?!['=])[^\s,;:<>"()@]+@[\w-]+(\.[\w-]+)*""")

#: The placeholders that a spreadsheet, an export or a person writes for a missing name.
_NO_NAME = re.compile(r"#.*|err:\d+|n/a|nan|none|null|tb[ad]|total|[\W_]*|0|\d+[.,]\d+(e\+\d+)?")
#: A numeric user name into which a spreadsheet has put thousands separators.
_GROUPED_DIGITS = re.compile(r"\d{1,3}([ .']\d{3})+([.,]\d+)?")
_HIGHEST_FIRST: tuple[Role, ...] = ("admin", "edit", "view")


class Enrolment(NamedTuple):
    """What a row's role and status say about a person."""

    #: The role, or None if the row gives none.
    role: Role | None = None
    is_staff: bool = False
    #: The role or status, as the row spells it, that keeps the person out.
    excluded_as: str = ""


def validate_cell_text(text: str) -> str:
    if "\ufffd" in text:
        raise MlrackError("It has a letter that is not in UTF-8.", SAVE)
    if "\n" in text or "\r" in text:
        raise MlrackError("A cell runs over several lines.", "Close its quotes, or split it.")
    return text


def has_no_roles(heading: str) -> bool:
    """Return whether a column with this heading is known to hold something else than roles."""
    return bool(NOT_A_ROLE_HEADING.match(lowercase_alphanumerics(heading)))


def is_test_account(table: RosterTable, line: CsvRow) -> bool:
    """Return whether the row is Canvas's test student or one of Blackboard's preview users."""
    user = table.cells_by_column(line.cells).get("user", "")
    if table.heading_of("user") == "sisloginid" and re.fullmatch("[0-9a-f]{40}", user):
        return True
    return user.endswith("_previewuser") and not table.is_handwritten


def parse_member(roster: Roster, table: RosterTable, line: CsvRow) -> str:
    """Return the member that a row names. The email takes precedence over the user name."""
    cells = table.cells_by_column(line.cells)
    text = validate_cell_text(cells.get("email") or cells.get("user") or "")
    if not text:
        raise MlrackError("It names no member.", CORRECT)
    if table.is_from_brightspace and re.fullmatch(r"#[\w.@+-]+", text):
        text = text[1:]
    try:
        if prefixed := re.fullmatch(r"(user|group) ?: *(.*)", text, re.IGNORECASE):
            return validate_member_name(
                f"{prefixed[1].lower()}:{_reject_typographic_marks(prefixed[2])}"
            )
        if "@" not in text and roster.email_domain and not cells.get("email"):
            text = f"{_parse_user_name(text)}@{roster.email_domain}"
        if "@" in text:
            return validate_member_name(_parse_email_address(text.lower()))
        return validate_member_name(text if "email" in cells else f"user:{_parse_user_name(text)}")
    except ValueError as error:
        raise MlrackError(f"{text[:80]!r}: {error}.", CORRECT) from None


def parse_enrolment(roster: Roster, table: RosterTable, line: CsvRow) -> Enrolment:
    """Return what the row says of the person's role. Of several roles, the highest counts."""
    cells = table.cells_by_column(line.cells)
    if not _is_active(roster, cells.get("status", "")):
        heading = table.header.cells[table.columns["status"]]
        return Enrolment(excluded_as=f"{heading}: {cells['status']}")
    if not (text := validate_cell_text(cells.get("role", ""))):
        if "role" in table.columns or "role" not in roster.columns.model_fields_set:
            _reject_role_in_ignored_column(table, line)
        return Enrolment()
    chosen = {role_word(word): role for word, role in roster.roles.items()}
    is_one_role = role_word(text) in chosen or role_word(text) in ROLES
    parts = [text] if is_one_role else re.split("[,;|、]", text)
    roles = set[str | None]()
    for part in parts:
        if (word := role_word(part)) not in chosen and word not in ROLES:
            raise MlrackError(
                f"There is no role {part.strip()[:80]!r}.",
                "Write owner, edit or view, or say in the roster's `roles` which of them it means.",
            )
        role = chosen.get(word, ROLES.get(word))
        roles.add("admin" if role == "owner" else role)
    highest = next((role for role in _HIGHEST_FIRST if role in roles), None)
    is_staff = not STAFF.isdisjoint(map(role_word, parts))
    return Enrolment(highest, is_staff, excluded_as="" if highest else text)


def _is_active(roster: Roster, status: str) -> bool:
    word = lowercase_alphanumerics(status)
    for named, is_active in roster.statuses.items():
        if lowercase_alphanumerics(plain_text(named)) == word:
            return is_active
    if word and word not in ACTIVE and word not in INACTIVE:
        raise MlrackError(
            f"It is not known whether people with the status {status[:80]!r} get access.",
            'Say so in the roster, as in `"statuses": {"STATUS": False}`. If the column holds '
            'something else, write `"columns": {"status": None}`, or name it as the "role".',
        )
    return word not in INACTIVE


def role_word(text: str) -> str:
    """Return the cell's text in the form in which the vocabulary lists roles."""
    # Canvas's reports write "StudentEnrollment".
    return lowercase_alphanumerics(plain_text(text)).removesuffix("enrollment")


def _reject_role_in_ignored_column(table: RosterTable, line: CsvRow) -> None:
    for index, cell in table.ignored_cells(line.cells).items():
        words = NOT_AN_EDITOR & set(map(lowercase_alphanumerics, cell.split(table.separator)))
        if words and not (words <= SURNAMES and has_no_roles(table.header.cells[index])):
            raise MlrackError(
                f"{cell[:80]!r} looks like a role, and is not in a column headed `role`.",
                "Without a role, the member would be an editor. Name the column of roles in the "
                'roster\'s `columns`, or write `"columns": {"role": None}` if there is none.',
            )


def _parse_email_address(text: str) -> str:
    shown, _, address = text.removesuffix(">").rpartition("<")
    address = _reject_typographic_marks(address.removeprefix("mailto:"))
    if not ADDRESS.fullmatch(address) or "@" in shown.replace(address, ""):
        raise ValueError("it is not one email address")
    return address


def _parse_user_name(text: str) -> str:
    if _NO_NAME.fullmatch(text.lower()) or _GROUPED_DIGITS.fullmatch(text):
        raise ValueError("it is a missing or garbled value. Write a real name as `user:NAME`")
    if re.search(r"""[,;|"]|^'""", text):
        raise ValueError("it is not one user's name. Write a name with such marks as `user:NAME`")
    return _reject_typographic_marks(text)


def _reject_typographic_marks(name: str) -> str:
    """Return the name unchanged, or raise ValueError if it has a non-ASCII mark or symbol.

    A word processor substitutes typographic quotes and dashes, which would name another user.
    """
    for mark in "" if name.isascii() else name:
        is_letter = unicodedata.category(mark)[0] in "LMN" and not "\u02b0" <= mark <= "\u02ff"
        if not (is_letter or mark.isascii()):
            called = unicodedata.name(mark, "character").lower()
            raise ValueError(f"it has a {called} ({mark}). Type a plain ' or - in its place")
    return name
