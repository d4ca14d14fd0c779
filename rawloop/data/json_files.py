"""JSON Lines and JSON documents, read one record at a time so that memory does not grow with the file."""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from rawloop.data.files import MAX_RECORD_CHARS, TOO_LONG, open_text, read_lines, suffix_of
from rawloop.errors import UsageError

MAX_NESTING = 100
READ_CHARS = 2**16
_BLANK = re.compile(r"[ \t\r\n\ufeff\x1a]*")  # with the marks that `cat` and DOS tools leave
_decode = json.JSONDecoder().raw_decode


def holds_json(path: Path, encoding: str | None) -> bool:
    if suffix_of(path) in (".json", ".jsonl", ".ndjson"):
        return True
    with open_text(path, encoding) as file:
        first_line = re.split("[\r\n]", file.read(READ_CHARS).lstrip("\ufeff").lstrip(), maxsplit=1)[0]
    return bool(re.match(r'(\[\s*)?\{\s*"[^"]*"\s*:|\[\s*$', first_line))


def read_json(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """People mix up .json and .jsonl, so the content decides: a first line that is a whole record means lines."""
    with open_text(path, encoding) as file:
        if not _is_one_record_a_line(path, file):
            file.seek(0)
            if (document := _Document(path, file)).peek() == "{":
                # Read it once to its end, so that a second list of records is reported before any bad row of the first.
                deque(document.records(), maxlen=0)
            file.seek(0)
            yield from (
                (f"{path}, record {at}", record) for at, record in enumerate(_Document(path, file).records(), 1)
            )
            return
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(f"{path}, line {number}", error) from None
            yield f"{path}, line {number}", _shallow(value, line, f"{path}, line {number}")


def _is_one_record_a_line(path: Path, file: IO[str]) -> bool:
    lines = (line.strip("\ufeff\x1a \t\r\n") for line in iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""))
    lines = (line for line in lines if line)
    first_line = next(lines, "")
    try:
        first = json.loads(first_line)
    except (ValueError, RecursionError):  # whatever is wrong, reading it as a document will say where
        return False
    return (suffix_of(path) != ".json" and isinstance(first, dict)) or next(lines, None) is not None


class _Document:
    """A window that moves over a document. The standard decoder reads each record in it."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self.path, self.file, self.text, self.at = path, file, "", 0
        self.lines_before = self.chars_before = 0

    def records(self) -> Iterator[Any]:
        """Yield those of `[records]`, of `{"data": [records]}`, or else the document itself."""
        if self.take("["):
            yield from (self.value() for _ in self.members("]"))
        elif self.take("{"):
            yield from self.wrapped_records()
        elif self.peek():
            yield self.value()
        if self.peek():
            raise self.error("Extra data")

    def wrapped_records(self) -> Iterator[Any]:
        fields: dict[str, Any] = {}
        listed, start = None, self.chars_before + self.at
        for _ in self.members("}"):
            key = self.value()
            if not (isinstance(key, str) and self.take(":")):
                raise self.error("Expecting a name in double quotes and a colon")
            if self.peek() != "[" or not self.starts_list_of_records():
                fields[key] = self.value()
            elif listed is None:
                listed = key
                self.take("[")
                yield from (self.value() for _ in self.members("]"))
                start = self.chars_before + self.at
            else:
                raise UsageError(
                    f"{self.path} holds several lists of records ({listed}, {key}). Put each in its own file."
                )
            if self.chars_before + self.at - start > MAX_RECORD_CHARS:
                raise UsageError(f"{self.where(self.at)}: the record is {TOO_LONG}")
        if listed is None:
            yield fields

    def starts_list_of_records(self) -> bool:
        if len(self.text) - self.at < READ_CHARS:
            self.read()
        return bool(re.compile(r"\[\s*\{").match(self.text, self.at))

    def members(self, closing: str) -> Iterator[None]:
        """Stop at each member of a list or an object, for the caller to read it."""
        if self.take(closing):
            return
        yield
        while not self.take(closing):
            if not self.take(","):
                raise self.error("Expecting ',' delimiter")
            yield

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # Only an error in an open string or at the window's edge can be mended by what follows.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (is_cut and self.read()):
                    raise _invalid(self.where(error.pos), error) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(self.where(self.at), error) from None
            else:
                if end < len(self.text) - 2 or not self.read():  # a number might go on
                    start, self.at = self.at, end
                    return _shallow(value, self.text[start:end], self.path)

    def read(self) -> bool:
        """Drop what has been used, and double the rest. Return whether the file had more."""
        unread = len(self.text) - self.at
        if unread > MAX_RECORD_CHARS:
            raise UsageError(f"{self.where(self.at)}: the record is {TOO_LONG}")
        if more := self.file.read(max(READ_CHARS, min(unread, MAX_RECORD_CHARS + 1 - unread))):
            self.lines_before += self.text.count("\n", 0, self.at)
            self.text, self.chars_before, self.at = self.text[self.at :] + more, self.chars_before + self.at, 0
        return bool(more)

    def peek(self) -> str:
        """Return the next character that is not white space, or nothing at the end."""
        while True:
            self.at = _BLANK.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def where(self, position: int) -> str:
        line = self.lines_before + self.text.count("\n", 0, position) + 1
        return f"{self.path}, line {line}"

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where(self.at)}: not valid JSON ({problem}).")


def _invalid(where: str, error: Exception) -> UsageError:
    if isinstance(error, RecursionError):
        return UsageError(f"{where}: nested deeper than the limit of {MAX_NESTING}.")
    if isinstance(error, json.JSONDecodeError):
        return UsageError(f"{where}: not valid JSON ({error.msg}, near {error.doc[error.pos : error.pos + 20]!r}).")
    return UsageError(f"{where}: {error}.")


def _shallow(value: Any, text: str, where: object) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value] if isinstance(value, dict | list) else []
        for _ in range(MAX_NESTING):
            inner = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for item in chain.from_iterable(inner) if isinstance(item, dict | list)]
        if level:
            raise _invalid(str(where), RecursionError())
    return value
