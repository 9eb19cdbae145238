"""Split a roster's cells into groups, and give each group a team name that never changes."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator

from mlrack.errors import MlrackError
from mlrack.settings.roster.table import CORRECT, RosterTable, plain_text
from mlrack.settings.roster.vocabulary import (
    NO_GROUP,
    ONE_GROUP_HEADINGS,
    SECTION_HEADINGS,
    lowercase_alphanumerics,
)
from mlrack.settings.roster_model import Roster
from mlrack.settings.teams import SYSTEM_NAMESPACE
from mlrack.settings.types import DNS_LABEL

_MAX_CELL_LENGTH = 2000
_READABLE_LENGTH = 40
_MOST_MARKS_IN_NAME = 3
# A mark inside brackets belongs to the name, as in "Gruppe 1 (Di, 10 Uhr)".
_BETWEEN_GROUPS = r"[,;|、](?![^(]{0,60}\))"
_BETWEEN_SECTIONS = rf",? and |{_BETWEEN_GROUPS}"
#: What a spreadsheet or a person writes for a missing team.
_PLACEHOLDER = re.compile(
    r"#(?!\d).*|err:\d+|n/a|nan|none|null|tb[ad]|total"
    r"|[!-/:-@\[-`{-~\s\u2010-\u2015]*"
)
_REFORMATTED_NUMBER = re.compile(r"\d+[.,]0+|[\d.,]+e\+\d+")
#: A formula, a quote that was left over, or the question marks that stand for lost letters.
_DAMAGED = re.compile(r"""^['=].*|[^"]*"[^"]*|.*\?.+|.*[\W\d]\?""")


def team_name_of_group(group: str, prefix: str | None = None) -> str:
    """Return the name of a group's team, which depends on nothing but the arguments.

    A name that Kubernetes accepts is only put in lower case and hyphenated. Any other keeps its
    Latin letters and digits, and gains a hash of the whole name, so that two groups stay apart.
    Changing this rule would cut teams off from their data.
    """
    key = _spelling_key(f"{prefix} {group}" if prefix else group)
    if re.fullmatch(DNS_LABEL, key):
        return key
    letters = (c for c in unicodedata.normalize("NFKD", key) if not unicodedata.combining(c))
    readable = "-".join(re.findall("[a-z0-9]+", "".join(letters)))
    if not readable[:1].isalpha():
        readable = f"group-{readable}"
    digest = hashlib.sha256(key.encode()).hexdigest()[:8]
    return f"{readable[:_READABLE_LENGTH].rstrip('-')}-{digest}"


def _spelling_key(group: str) -> str:
    return re.sub(r"[\s_]+", "-", group.lower())


class GroupReader:
    """A reader of one roster's team column. `declared` has the names in the setting `teams`."""

    def __init__(self, roster: Roster, table: RosterTable, declared: Collection[str]) -> None:
        self._roster, self._table, self._declared = roster, table, declared
        self._chosen = {_spelling_key(plain_text(g)): n for g, n in roster.team_names.items()}
        self._whole_cells = set(map(_spelling_key, table.team_cells))
        self._spellings = defaultdict[str, dict[str, None]](dict)
        self._key_by_team: dict[str, str] = {}

    def groups_by_team(self, cell: str) -> dict[str, str]:
        """Return the teams that a cell names, each with its group as the cell spells it."""
        if len(cell) > _MAX_CELL_LENGTH:
            raise MlrackError(f"Its groups have more than {_MAX_CELL_LENGTH} characters.", CORRECT)
        named = {self._team_of(group): group for group in self._split(cell)}
        return {team: group for team, group in named.items() if team}

    def is_blank(self, cell: str) -> bool:
        """Return whether the cell says that the person is in no group."""
        if self._table.is_handwritten or _spelling_key(cell) in self._chosen:
            return not cell
        return not cell.strip("-\u2013\u2014") or lowercase_alphanumerics(cell) in NO_GROUP

    def merged_spellings(self) -> Iterator[list[str]]:
        """Yield the spellings of each group that the cells read so far write in several ways."""
        return (list(each) for each in self._spellings.values() if len(each) > 1)

    def lookalike_groups(self) -> Iterator[list[str]]:
        """Yield the groups that get separate teams, although only punctuation tells them apart."""
        by_letters = defaultdict[str, list[str]](list)
        for key, (group, *_) in self._spellings.items():
            by_letters[lowercase_alphanumerics(key)].append(group)
        return (groups for groups in by_letters.values() if len(groups) > 1)

    def _split(self, cell: str) -> list[str]:
        roster, heading = self._roster, self._table.heading_of("team")
        if _spelling_key(cell) in self._chosen:
            return [cell]
        if "group_separator" in roster.model_fields_set:
            separator = roster.group_separator
            return _parts(cell, re.escape(separator)) if separator else [cell]
        if heading in ONE_GROUP_HEADINGS:
            return [cell]
        for separators in [_BETWEEN_SECTIONS] * (heading in SECTION_HEADINGS) + [_BETWEEN_GROUPS]:
            parts = list(self._parts_with_whole_names(cell, separators)) or [cell]
            if parts == [cell] or any(map(self._is_known_group, parts)):
                return parts
        # Splitting "Lab 1, Tuesday" and "Lab 2, Tuesday" would put both labs into one team.
        raise MlrackError(
            f"{cell[:80]!r} may be one group or several.",
            'Give its roster `"group_separator": ","` if such cells hold several groups, and '
            '`"group_separator": None` if they hold one.',
        )

    def _parts_with_whole_names(self, cell: str, separators: str) -> Iterator[str]:
        """Split the cell, but not inside a known name such as "Vision and Language"."""
        # The marks are kept, at the odd indexes.
        pieces, start = re.split(f"({separators})", cell), 0
        while start < len(pieces):
            runs = (pieces[start : start + 2 * n + 1] for n in range(_MOST_MARKS_IN_NAME, 0, -1))
            names = (run for run in runs if len(run) < len(pieces) and self._is_one_name(run))
            run = next(names, pieces[start : start + 1])
            if part := "".join(run).strip():
                yield part
            start += len(run) + 1

    def _is_one_name(self, pieces: list[str]) -> bool:
        key, parts = _spelling_key("".join(pieces).strip()), map(str.strip, pieces[::2])
        return key in self._chosen or (
            key in self._whole_cells and not any(map(self._is_known_group, parts))
        )

    def _is_known_group(self, group: str) -> bool:
        key = _spelling_key(group)
        name = team_name_of_group(group, self._roster.prefix)
        return key in self._whole_cells or key in self._chosen or name in self._declared

    def _team_of(self, group: str) -> str | None:
        if (key := _spelling_key(group)) in self._chosen:
            return self._chosen[key]
        name = team_name_of_group(group, self._roster.prefix)
        remedy = f"{CORRECT} If the group is meant, name its team in the roster's `team_names`."
        if _PLACEHOLDER.fullmatch(group.lower()):
            raise MlrackError(f"Its team, {group[:80]!r}, stands for a missing value.", remedy)
        if _REFORMATTED_NUMBER.fullmatch(group.lower()):
            cause = f"Its team, {group[:80]!r}, looks like a number that a spreadsheet has changed."
            raise MlrackError(cause, remedy)
        is_misplaced = "@" in group and not self._table.has_team_for_each_member
        if is_misplaced or _DAMAGED.fullmatch(group):
            raise MlrackError(f"Its team, {group[:80]!r}, looks damaged or misplaced.", remedy)
        if SYSTEM_NAMESPACE.fullmatch(name):
            raise MlrackError(f"Its team {name!r} is the name of a system namespace.", remedy)
        if self._key_by_team.setdefault(name, key) != key:
            raise MlrackError(f"{group[:80]!r} and another group would both be {name}.", remedy)
        self._spellings[key][group] = None
        return name


def _parts(cell: str, separators: str) -> list[str]:
    return [part.strip() for part in re.split(separators, cell) if part.strip()] or [cell]
