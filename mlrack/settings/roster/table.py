"""Parse the roster's CSV file into a table, and refuse a file in which data could be lost."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mlrack.errors import MlrackError, explain_os_errors
from mlrack.settings.roster.header import (
    SEPARATORS,
    ColumnIndexes,
    has_own_headings,
    header_columns,
    unclear_header_error,
)
from mlrack.settings.roster.vocabulary import GRADEBOOK_ROWS, lowercase_alphanumerics
from mlrack.settings.roster_model import Roster
from mlrack.yamlfile import PATH_REMEDY

MAX_ROWS, MAX_BYTES = 10_000, 8 * 2**20
SAVE = 'Save it as "CSV UTF-8".'
CORRECT = "Correct or delete the row."

_TITLE_ROWS = 50
# Copying from a web page can leave these invisible characters.
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")


class CsvRow(NamedTuple):
    """One row of the CSV file. `is_closed` is false if a quote is still open at the file's end."""

    #: The row's number, as a spreadsheet shows it.
    number: int
    cells: list[str]
    #: The row's lines in the file. There are several if quotes enclose a line break.
    texts: list[str]
    is_closed: bool


@dataclass
class RosterTable:
    """A parsed roster. `title` holds the rows above the header, and `rows` those below it."""

    separator: str
    title: list[CsvRow]
    header: CsvRow
    columns: ColumnIndexes
    rows: list[CsvRow]

    @cached_property
    def is_handwritten(self) -> bool:
        """Return whether the list was written for mlrack, and not exported from a platform."""
        return has_own_headings(self.header.cells)

    @cached_property
    def is_from_brightspace(self) -> bool:
        """Return whether Brightspace exported the list. It writes "#" before each user name."""
        words = map(lowercase_alphanumerics, self.header.cells)
        return not {"endoflineindicator", "orgdefinedid"}.isdisjoint(words)

    @property
    def has_team_for_each_member(self) -> bool:
        """Return whether one column names both the member and the team."""
        return self.columns.get("team", -1) in (self.columns.get("email"), self.columns.get("user"))

    @cached_property
    def team_cells(self) -> list[str]:
        return [self.cells_by_column(row.cells).get("team", "") for row in self.rows]

    def heading_of(self, column: str) -> str:
        """Return a column's heading, in lower case and without spaces, or "" if it has none."""
        return lowercase_alphanumerics(self.cells_by_column(self.header.cells).get(column, ""))

    def is_gradebook_row(self, line: CsvRow) -> bool:
        """Return whether the row is one that a gradebook adds, such as "Points Possible"."""
        labels = map(lowercase_alphanumerics, line.cells)
        return self.names_nobody(line) and not GRADEBOOK_ROWS.isdisjoint(labels)

    def names_nobody(self, line: CsvRow) -> bool:
        """Return whether the row is empty in every column that is read, and has no address."""
        return not any(self.cells_by_column(line.cells).values()) and "@" not in "".join(line.cells)

    def cells_by_column(self, cells: list[str]) -> dict[str, str]:
        return {name: "".join(cells[index : index + 1]) for name, index in self.columns.items()}

    def ignored_cells(self, cells: list[str]) -> dict[int, str]:
        """Return a row's non-empty cells in the columns that mlrack ignores, by column index."""
        taken = self.columns.values()
        return {index: cell for index, cell in enumerate(cells) if cell and index not in taken}

    def check_quotes(self, line: CsvRow) -> None:
        """Refuse a row whose quoted cell swallows another member's row or is never closed.

        Other cells with several lines are allowed.
        """
        own = int(line.number > self.header.number)
        if len(line.texts) > 1 and sum(map(self._looks_like_member_row, line.texts)) > own:
            raise MlrackError("A cell runs over the rows after it.", "Close its quotes.")
        if not line.is_closed:
            raise MlrackError("A cell runs over the end of the file.", "Close its quotes.")

    def check_cell_count(self, line: CsvRow) -> None:
        """Refuse a row whose number of cells suggests that they have shifted.

        One separator too many or too few moves the cells after it into other columns.
        """
        has, width = len(line.cells), len(self.header.cells)
        is_odd = self._can_cells_shift_unnoticed and has not in (
            width,
            self._most_common_cell_count,
        )
        # A stray quote can join the team's cell to the next, which then reads as another group.
        team = self.cells_by_column(line.cells).get("team", "")
        is_joined = has < width and self.separator in team
        if is_odd or is_joined or any(line.cells[width:]):
            raise MlrackError(
                f"The header has {width} cells and this row has {has}, so some may have moved.",
                f"Give it one cell for each heading, and quote any that holds {self.separator!r}.",
            )

    def check_row_above_header(self, line: CsvRow) -> None:
        """Refuse a row above the header if it names a member.

        Sorting a sheet can move its header below some of the members.
        """
        cells = self.cells_by_column(line.cells)
        team = cells.get("team", "")
        is_identifiable = "email" in cells or (team and team in self.team_cells)
        if is_identifiable and self._names_a_member(line.cells):
            raise MlrackError("It names a member above the header.", "Move it down, or delete it.")

    def _looks_like_member_row(self, text: str) -> bool:
        cells = [cell.strip('" \r\n') for cell in text.split(self.separator)]
        # A quoted separator moves the columns, so in a whole row an address counts anywhere.
        is_whole = len(cells) >= len(self.header.cells) and "@" in text
        return is_whole or self._names_a_member(cells)

    def _names_a_member(self, cells: list[str]) -> bool:
        read = self.cells_by_column(cells)
        has_member = "@" in read["email"] if "email" in read else bool(read["user"])
        return has_member and (bool(read.get("team")) or not self.is_handwritten)

    @cached_property
    def _can_cells_shift_unnoticed(self) -> bool:
        """Return whether an ignored CSV column could shift a used column's cells unnoticed.

        A shift before the email column is noticed, since that column then holds no address.
        """
        between = range(self.columns.get("email", -1) + 1, max(self.columns.values()))
        return any(index not in self.columns.values() for index in between)

    @cached_property
    def _most_common_cell_count(self) -> int:
        """Return the most common number of cells in a row, but no fewer than the header has.

        Some programs end every row but the header with a separator. With fewer than three rows
        there is no usual width, and the result is 0.
        """
        [(width, _)] = Counter(len(row.cells) for row in self.rows).most_common(1)
        return max(width, len(self.header.cells)) if len(self.rows) > 2 else 0


def read_table(roster: Roster) -> RosterTable | None:
    """Parse the roster's file into a table, or return None if the file is empty.

    The separator is the first one with which some row reads as a header.
    """
    text, seen = _read_csv_text(roster.file), list[CsvRow]()
    for separator in SEPARATORS:
        lines, title = _parse_csv_rows(text, separator), list[CsvRow]()
        for line in islice(lines, _TITLE_ROWS):
            if columns := header_columns(line.cells, roster):
                rows = _member_rows(lines, columns, roster)
                return RosterTable(separator, title, line, columns, rows)
            title.append(line)
        seen += title
    if re.search(r"\w", text):
        raise unclear_header_error([line.cells for line in seen], roster)
    return None


def plain_text(text: str) -> str:
    """Return the text without invisible characters, outer spaces and compatibility forms."""
    return _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).strip()


def _read_csv_text(path: Path) -> str:
    with explain_os_errors("Cannot read it", PATH_REMEDY), path.expanduser().open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise MlrackError(f"It is larger than {MAX_BYTES >> 20} MiB.", "Drop other columns.")
    if b"\0" in content:
        raise MlrackError(
            'It is not text in UTF-8, but a workbook or UTF-16, which Excel calls "Unicode Text".',
            'Open it in a spreadsheet program, and save it as "CSV UTF-8".',
        )
    # Only the columns that we read must be UTF-8: a column of people's names often is not.
    return content.decode("utf-8-sig", errors="replace")


def _parse_csv_rows(text: str, separator: str) -> Iterator[CsvRow]:
    # A row takes in the empty line at the end only if its quotes are still open.
    physical = [*io.StringIO(text, newline=""), ""]
    reader = csv.reader(physical, delimiter=separator, skipinitialspace=True)
    number, start = 0, 0
    try:
        for number, row in enumerate(reader, 1):
            end = reader.line_num
            cells = list(map(plain_text, row))
            if any(cells):
                yield CsvRow(number, cells, physical[start:end], end < len(physical))
            start = end
    except csv.Error:
        raise MlrackError(f"Row {number + 1} has no end.", "Close its quotes.") from None


def _member_rows(lines: Iterator[CsvRow], columns: ColumnIndexes, roster: Roster) -> list[CsvRow]:
    """Return the members' rows, skipping the repeated headers of concatenated lists."""
    rows = list[CsvRow]()
    for line in lines:
        again = {} if "@" in "".join(line.cells) else header_columns(line.cells, roster)
        # One heading alone does not make a header, since "Member" is also a role.
        if len(again) == 1 and again != columns:
            again = {}
        if again and (again != columns or len(line.texts) > 1):
            cause = f"Row {line.number} is a second header, with other columns."
            raise MlrackError(cause, "Give all rows the same columns, under one header.")
        rows += [] if again else [line]
        if len(rows) > MAX_ROWS:
            raise MlrackError(f"It has more than {MAX_ROWS:,} members.", "Shorten it.")
    return rows
