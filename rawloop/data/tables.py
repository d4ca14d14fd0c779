"""Delimited text as people save it. The delimiter, the quoting and the header are worked out from the content."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rawloop.data.columns import Column, loosely
from rawloop.data.files import MAX_RECORD_CHARS, head_lines, read_lines, suffix_of
from rawloop.errors import UsageError

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
MAX_TITLE_ROWS = 20
MAX_NAMED_UNUSED = 50
ANY = 2  # as a number of spaces after a delimiter: skip them all
OWN_SPACE = "\ufdd2"  # hides a cell's own leading space from the CSV reader. It is a noncharacter, which no text has.
GENERIC_NAMES = {"id", "index", "text", "label", "sentence", "input", "output"}


def read_table(
    path: Path, columns: Sequence[Column], encoding: str | None, header: bool | None, unused: set[str]
) -> Iterator[Row]:
    """Yield each data row's line number and chosen cells. `header` None means: work out whether there is one.

    The name or the number of every other column that holds a value is added to `unused`.
    """
    lines = head_lines(path, encoding)
    delimiter = _sniff_delimiter(path, lines, columns)
    spaces = _layout_spaces(path, lines, delimiter, columns)
    quoted = delimiter != "\t" or _tabs_are_quoted(path, encoding)

    def rows() -> Iterator[Row]:
        return _split(path, read_lines(path, encoding), delimiter, quoted, spaces)

    head = list(islice(rows(), MAX_TITLE_ROWS + 1))
    if not head:
        raise UsageError(f"{path} is empty.")
    skip, positions = _locate(path, head, columns, header)
    model_row = head[max(skip - 1, 0)][1]
    width = len(model_row)
    others = [at for at in range(width) if at not in positions][:MAX_NAMED_UNUSED]
    for line, cells in islice(rows(), skip, None):
        if len(cells) <= max(positions) or any(cell.strip() for cell in cells[width:]):
            hint = f" Text that contains {delimiter!r} must be in double quotes." if len(cells) > width else ""
            raise UsageError(f"{path}, line {line}: {len(cells)} column(s) where the table has {width}.{hint}")
        if not (skip and cells == model_row):  # files joined with `cat` repeat their header
            for at in [at for at in others if at < len(cells) and cells[at].strip()]:
                others.remove(at)
                unused.add((model_row[at].strip() if skip else "") or f"column {at}")
            yield line, [cells[position] for position in positions]


def first_row(path: Path, encoding: str | None, columns: Sequence[Column] = ()) -> list[str]:
    """Return the row that names these columns; failing that, the first row below any title."""
    lines = head_lines(path, encoding)
    head = _leading_rows(path, lines, _sniff_delimiter(path, lines, columns))
    named = _named_header(path, head, columns)
    rows = [head[named[0] - 1][1]] if named else [cells for _, cells in head]
    wide = [cells for cells in rows if sum(bool(cell.strip()) for cell in cells) > 1]
    if 2 * len(wide) >= len(rows):  # where most rows have several cells, a row of one is a title
        rows = wide
    return [cell.strip().strip('"') for cell in rows[0]] if rows else []


def has_header(path: Path, encoding: str | None) -> bool:
    """Whether a file is a table that names its columns. Prose has commas too, but not equally many on each line."""
    lines = head_lines(path, encoding)
    delimiter, names = _sniff_delimiter(path, lines, ()), first_row(path, encoding)
    rows = [cells for _, cells in _leading_rows(path, lines, delimiter)]
    header_at = next((at for at, cells in enumerate(rows) if len(cells) == len(names)), 0)
    below = rows[header_at + 1 :]
    are_names = all(re.fullmatch(r"([\w.-]+( [\w.-]+){0,2})?", name) for name in names)
    if len(names) == 1:  # a lone word is more often a title, unless it is written as a field's name
        are_names = are_names and names[0].islower()
    # A broken row further down is for `read_table` to name.
    regular = sum(
        len(cells) == len(names) or (len(cells) > len(names) and not any(cells[len(names) :])) for cells in below
    )
    return are_names and bool(below) and ((delimiter == "\t" and len(names) > 1) or regular >= 0.9 * len(below))


def _leading_rows(path: Path, lines: list[str], delimiter: str) -> list[Row]:
    """Return the rows of a file's first lines, as far as they make sense with this delimiter."""
    rows: list[Row] = []
    with suppress(UsageError):
        for row in _split(path, lines, delimiter, quoted=delimiter != "\t"):
            rows.append(row)
    return rows


def _layout_spaces(path: Path, lines: list[str], delimiter: str, columns: Sequence[Column]) -> int:
    """Return how many spaces after a delimiter are layout, as the header shows: 0, 1 or `ANY`. The rest is text."""
    head = _leading_rows(path, lines, delimiter)
    if named := _named_header(path, head, columns):
        line_number, _ = head[named[0] - 1]
        header_line = lines[line_number - 1]
        return ANY if delimiter + "  " in header_line else int(delimiter + " " in header_line)
    # With no header to go by, a space before an opening quote shows that spaces are layout.
    return ANY if any(delimiter + ' "' in line for line in lines) else 0


def _split(path: Path, lines: Iterable[str], delimiter: str, quoted: bool, spaces: int = ANY) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    if not quoted:
        yield from ((number, line.split(delimiter)) for number, line in enumerate(lines, 1) if line.strip())
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = (line.replace("\r", " ") + "\n" for line in lines)
    if spaces == 1:  # the reader skips all spaces or none, so a cell's own is hidden from it
        lines = (re.sub(f'(?<={re.escape(delimiter)} ) (?![ "])', OWN_SPACE, line) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaces > 0 and delimiter != "\t")
    start = 1
    try:
        for cells in reader:
            if spaces == 1:
                cells = [cell.replace(OWN_SPACE, " ") for cell in cells]
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        advice = 'A quoted cell must end at its closing quote, and a quote inside it is written twice ("").'
        raise UsageError(f"{path}, line {start}: broken quoting ({error}). {advice}") from None


def _tabs_are_quoted(path: Path, encoding: str | None) -> bool:
    """Whether quotes in a tab-separated file are syntax, as a spreadsheet writes them, or just part of the text."""
    if not any('"' in line for line in read_lines(path, encoding)):
        return False
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line in read_lines(path, encoding):
            raw.append(line)
            yield line

    escapes, every_row_quoted = False, True
    try:
        for _, cells in _split(path, remembered(), "\t", quoted=True):
            lines = [line for line in raw if line.strip()]
            raw.clear()
            pieces = "\n".join(lines).split("\t")
            # Lines that would each be a whole row may just as well lie between two stray quotes.
            whole_rows = len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)
            escapes |= not whole_rows and (len(lines) > 1 or len(pieces) != len(cells))
            escapes |= any(piece.startswith('"') and '""' in piece[1:-1] for piece in pieces)
            every_row_quoted &= all(re.fullmatch(r'".*"|[-+.0-9eE]*', piece, re.DOTALL) for piece in pieces)
    except UsageError:
        return False
    return escapes or every_row_quoted


def _sniff_delimiter(path: Path, lines: list[str], columns: Sequence[Column]) -> str:
    """Prefer the delimiter that reveals the named header, then the one that gives most rows the same width."""

    def merit(delimiter: str) -> tuple[bool, float, float]:
        rows = _leading_rows(path, lines, delimiter)
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        regular = max(widths.values(), default=0) / max(len(rows), 1) * min(len(rows), 3)
        # Punctuation is followed by a space and a delimiter seldom is.
        spaced = sum(line.count(delimiter + " ") for line in lines)
        return _named_header(path, rows, columns) is not None, regular, -spaced

    return max(",;\t|" if suffix_of(path) == ".csv" else "\t,;|", key=merit)


def _named_header(path: Path, head: list[Row], columns: Sequence[Column]) -> tuple[int, list[int]] | None:
    if all(column.number is not None for column in columns):
        return None
    for index, (line, cells) in enumerate(head[: MAX_TITLE_ROWS + 1]):
        positions = [column.find(cells, f"{path}, line {line}") for column in columns]
        if None not in positions:
            return index + 1, [position for position in positions if position is not None]
    return None


def _locate(path: Path, head: list[Row], columns: Sequence[Column], header: bool | None) -> tuple[int, list[int]]:
    """Return how many rows stand above the data, and the columns' positions."""
    if header is not False and (named := _named_header(path, head, columns)):
        return named
    # A title has one cell, so the header or the first data is the first row with more.
    index = next((i for i, (_, cells) in enumerate(head) if sum(bool(cell.strip()) for cell in cells) > 1), 0)
    line, cells = head[index]
    where = f"{path}, line {line}"
    known = GENERIC_NAMES | {loosely(name) for column in columns for name in column.usual}
    known_cells = sum(loosely(cell) in known for cell in cells)
    width = max(position + 1 for position, cell in enumerate(cells) if cell.strip())

    positions = [column.number for column in columns]
    unnamed = all(column.given is None for column in columns) and (header is False or not known_cells)
    if unnamed and width == len(columns):
        positions = list(range(width))
    unplaced = [column for column, at in zip(columns, positions, strict=True) if at is None or at >= len(cells)]
    if unplaced:
        raise next((c for c in unplaced if c.find(cells, where) is None), unplaced[0]).missing(cells, where)

    if header is None and known_cells >= min(2, width):
        header = True
    if header is None and _looks_like_names(cells) and not any(_looks_like_names(row) for _, row in head[index + 1 :]):
        raise UsageError(f"{where}: cannot tell whether {cells[:6]} is a header. Give --header true or --header false.")
    return index + 1 if header else 0, [position for position in positions if position is not None]


def _looks_like_names(cells: list[str]) -> bool:
    return all(re.fullmatch(r"[A-Za-z_]\w*|", cell.strip(), re.ASCII) for cell in cells)
