"""Find files and decode them into lines: folders, globs, gzip, byte-order marks and legacy encodings."""

import codecs
import glob
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from rawloop.errors import UsageError, suggest

MAX_RECORD_CHARS = 2**26
USUAL_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")
DATA_SUFFIXES = (*USUAL_SUFFIXES, ".tmx", ".conll", ".conllu", ".iob", ".bio")
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
LEGACY_ENCODINGS = {
    "gb18030": "Chinese",
    "cp949": "Korean",
    "big5": "Traditional Chinese",
    "cp932": "Japanese",
    "cp1252": "Western European",
}
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(source: str, flag: str) -> list[Path]:
    """Return the file, a folder's data files or a glob's matches, in natural order (part-2 before part-10)."""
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
        ]
        # Annotations and memories that lie beside other data files are not more of the same rows.
        files = [file for file in files if suffix_of(file) in USUAL_SUFFIXES] or files
        if not files:
            raise UsageError(f"--{flag}: the folder {source} has no {', '.join(DATA_SUFFIXES)} file.")
    elif path.exists():
        raise UsageError(f"--{flag}: {source} is not a regular file. Data is read more than once, so save it first.")
    else:
        files = [Path(match) for match in glob.glob(str(path), recursive=True) if Path(match).is_file()]
        if not files:
            neighbours = [file.name for file in path.parent.glob("*")]
            raise UsageError(f"--{flag}: no such file: {source}.{suggest(path.name, neighbours)}")
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines without their ends. Only LF and CRLF end a line, or CR in a file that has no LF."""
    with _open_text(path, encoding) as file:
        number = 0
        while line := file.readline(MAX_RECORD_CHARS + 1):
            number += 1
            if len(line) > MAX_RECORD_CHARS:
                raise UsageError(f"{path}, line {number}: longer than the limit of {MAX_RECORD_CHARS:,} characters.")
            if "\0" in line:
                raise UsageError(f"{path}, line {number}: a NUL character. Is it binary, or is --encoding wrong?")
            # Joining files with `cat` leaves their marks in the middle, and DOS tools end a file with Ctrl-Z.
            yield line.rstrip("\r\n\x1a").lstrip("\ufeff")


def read_text(path: Path, encoding: str | None = None, limit: int = MAX_RECORD_CHARS) -> str:
    """Return a whole file's text, with LF line ends."""
    pieces, size = [], 0
    with _open_text(path, encoding) as file:
        while piece := file.read(2**20):
            pieces.append(piece)
            size += len(piece)
            if size > limit:
                raise UsageError(f"{path}: more than {limit:,} characters to read at once. Use one record a line.")
    return "".join(pieces).lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    try:
        with open_bytes(path) as raw:
            head = raw.read(2**16)
            raw.seek(0)
            encoding = _choose_encoding(path, head, encoding)
            start = head.decode(encoding, errors="ignore")
            newline = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
            try:
                yield io.TextIOWrapper(raw, encoding=encoding, newline=newline)
            except UnicodeError:
                raise _undecodable(path, encoding) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _choose_encoding(path: Path, head: bytes, asked: str | None) -> str:
    """What a file proves about itself beats --encoding, so that one flag serves a GB18030 file beside a UTF-8 one."""
    try:
        "".encode(asked or "utf-8")
    except LookupError:
        raise UsageError(f"--encoding: unknown encoding {asked!r}.{suggest(str(asked), LEGACY_ENCODINGS)}") from None
    for magic, kind in NOT_TEXT.items():
        if head.startswith(magic):
            raise UsageError(f"{path} is {kind}, not text. Save or unpack it as CSV or JSON Lines.")
    for mark, encoding in MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: each ASCII character, the line end included, has a zero byte, always on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if asked is None and max(even, odd) > max(2 * min(even, odd), len(head) / 200, 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    # Legacy text that is also valid UTF-8 does not last eight characters.
    if sum(not character.isascii() for character in _try_decode(head, "utf-8") or "") >= 8:
        return "utf-8"
    return asked or "utf-8"


def _try_decode(data: bytes, encoding: str) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data)  # `data` may end inside a character
    except UnicodeError:
        return None


def _undecodable(path: Path, encoding: str) -> UsageError:
    if encoding.lower().replace("_", "-").startswith(("utf-16", "utf-32")):
        return UsageError(f"{path} is not valid {encoding}: it is cut short, or --encoding is wrong.")
    number, line = 0, b""
    with open_bytes(path) as raw:
        for line in iter(lambda: raw.readline(MAX_RECORD_CHARS), b""):
            number += 1
            if _try_decode(line + b"\n", encoding) is None:
                break
        sample = line + raw.read(2**16)
    # Several encodings usually decode without error. Only a reader can tell which gives words, so show each.
    readings = [
        f"\n  --encoding {name} ({language}) reads it as: {line.decode(name, errors='ignore').strip()[:60]!r}"
        for name, language in LEGACY_ENCODINGS.items()
        if _try_decode(sample, name) is not None
    ]
    advice = "Save it as UTF-8, or name its encoding with --encoding." + "".join(readings)
    return UsageError(f"{path}, line {number}: not valid {encoding}. {advice}")
