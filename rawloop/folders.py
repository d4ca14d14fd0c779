"""Put a file in a folder so that it is on the disk, and whole or absent."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rawloop.errors import UsageError


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    """Write a text file, or its lines as they come, so that a kill or an error never leaves half of it."""
    staging = path.with_name(f".{path.name}.rawloop-partial")
    try:
        with staging.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines([text] if isinstance(text, str) else text)
        flush(staging)
        staging.replace(path)
    except OSError as error:
        raise UsageError(f"Could not write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            staging.unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
