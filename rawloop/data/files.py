"""Find files and decode them into lines: folders, globs, gzip and encodings, within the limits on their size."""

import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, cast

from rawloop.checkpoint.run_folder import is_run_output
from rawloop.data.cache import remembered
from rawloop.errors import UsageError, suggest

MAX_RECORD_CHARS = 2**23  # all of Shakespeare is 5.4 million
TOO_LONG = f"longer than the limit of {MAX_RECORD_CHARS:,} characters. Split it into several."
# Real text shrinks 3 to 30 times in gzip, and one repeated character 1,000 times.
MAX_GZIP_RATIO, FREE_GZIP_BYTES = 200, 2**26
HEAD_LINES = 200
USUAL_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")
DATA_SUFFIXES = (*USUAL_SUFFIXES, ".tmx", ".conll", ".conllu", ".iob", ".bio")
HOW_TO_DECODE = (
    "Save it as UTF-8, or give --encoding, such as gb18030 (Chinese), cp949 (Korean), cp1252 (Western European) or "
    "utf-16-le. An Excel workbook, a PDF or an archive must first be saved or unpacked as CSV or JSON Lines."
)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(source: str, flag: str) -> list[Path]:
    """Return the file, a folder's data files or a glob's matches, in natural order (part-2 before part-10).

    What a run wrote is data only if it is asked for by name.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [
            file
            for file in path.iterdir()
            if file.is_file()
            and suffix_of(file) in DATA_SUFFIXES
            and not file.name.lower().startswith((".", "~$", "readme", "license"))
            and not is_run_output(file)
        ]
        # A CoNLL or TMX file beside tables or JSON is usually the same data in another form, so it is passed over.
        files = [file for file in files if suffix_of(file) in USUAL_SUFFIXES] or files
        if not files:
            raise UsageError(f"--{flag}: the folder {source} has no data file ({', '.join(DATA_SUFFIXES)}).")
    elif path.exists():
        raise UsageError(f"--{flag}: {source} is not a regular file. Data is read more than once, so save it first.")
    else:
        files = [Path(match) for match in glob.glob(str(path), recursive=True) if Path(match).is_file()]
        files = [file for file in files if file.name == path.name or not is_run_output(file)]
        if not files:
            neighbours = [file.name for file in path.parent.glob("*")]
            raise UsageError(f"--{flag}: no such file: {source}.{suggest(path.name, neighbours)}")
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines without their ends. Only LF and CRLF end a line, or CR in a file that has no LF."""
    with open_text(path, encoding) as file:
        number = 0
        while line := file.readline(MAX_RECORD_CHARS + 1):
            number += 1
            if len(line) > MAX_RECORD_CHARS:
                raise UsageError(f"{path}, line {number}: {TOO_LONG}")
            if "\0" in line:
                raise UsageError(f"{path}, line {number}: a NUL character. {HOW_TO_DECODE}")
            # Joining files with `cat` leaves byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
            yield line.rstrip("\r\n\x1a").lstrip("\ufeff")


def head_lines(path: Path, encoding: str | None) -> list[str]:
    """Return enough of a file's first lines to tell its format."""
    lines, size = [], 0
    for line in islice(read_lines(path, encoding), HEAD_LINES):
        lines.append(line)
        if (size := size + len(line)) > MAX_RECORD_CHARS:
            break
    return lines


def read_text(path: Path, encoding: str | None = None, limit: int = MAX_RECORD_CHARS) -> str:
    """Return a whole file's text, with LF line ends."""
    with open_text(path, encoding) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise UsageError(f"{path} is longer than the limit of {limit:,} characters.")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return path.open("rb")
    if fault := remembered([path], "gzip", lambda: _gzip_fault(path)):
        raise UsageError(f"{path}{fault}")
    return cast(IO[bytes], gzip.open(path))


def _gzip_fault(path: Path) -> str:
    """One quick pass, because reading gigabytes line by line would take many minutes to reach a limit."""
    lines = 1
    with path.open("rb") as packed, gzip.open(packed) as file:
        try:
            while block := file.read(2**20):
                lines += block.count(b"\n")
                if file.tell() > FREE_GZIP_BYTES + MAX_GZIP_RATIO * packed.tell():
                    return f", line {lines}: expands past the limit of {MAX_GZIP_RATIO} times. Unpack it if it is data."
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            return f", line {lines}: the gzip file is damaged ({error})."
    return ""


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Open a file as text, in the encoding of its byte-order mark, else in `encoding`, else as UTF-8."""
    try:
        with open_bytes(path) as raw:
            head = raw.read(2**16)
            raw.seek(0)
            encoding = _choose_encoding(head, encoding)
            start = head.decode(encoding, errors="ignore")
            if "\0" in start[:2]:  # UTF-16 without a mark can be valid UTF-8, with a NUL beside each letter
                raise UsageError(f"{path}, line 1: a NUL character. {HOW_TO_DECODE}")
            newline = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
            try:
                yield io.TextIOWrapper(raw, encoding=encoding, newline=newline)
            except UnicodeError:
                line = _first_bad_line(path, encoding)
                raise UsageError(f"{path}, line {line}: not valid {encoding}. {HOW_TO_DECODE}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def _choose_encoding(head: bytes, asked: str | None) -> str:
    try:
        "".encode(asked or "utf-8")
    except LookupError:
        raise UsageError(f"--encoding: unknown encoding {asked!r}.") from None
    found = json.detect_encoding(head)
    has_mark = found in ("utf-8-sig", "utf-16", "utf-32")
    return found if has_mark else asked or "utf-8"


def _first_bad_line(path: Path, encoding: str) -> int:
    line, text = 1, ""
    with open_bytes(path) as raw, suppress(UnicodeError):  # `utf-16` refuses a file without a mark outright
        file = io.TextIOWrapper(raw, encoding=encoding, errors="replace")
        while (text := file.read(2**20)) and "\ufffd" not in text:
            line += text.count("\n")
    return line + text.partition("\ufffd")[0].count("\n")
