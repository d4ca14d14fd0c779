"""How rawloop speaks to the user: mistakes, missing extras and notes."""

import difflib
import importlib
import os
import re
import sys
from collections.abc import Iterable
from types import ModuleType

import torch.distributed as dist


class UsageError(ValueError):
    """Something the user can mend. The message names the flag, or the file, line and field."""


def printable(text: str) -> str:
    """Return the text with its control characters spelt out, so that data cannot give a terminal commands."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def is_rank_zero() -> bool:
    """The process group knows best, because not every launcher sets RANK."""
    return dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print once for the whole job, without tearing a progress bar."""
    if is_rank_zero():
        from tqdm import tqdm

        tqdm.write(printable(str(message)))
        sys.stdout.flush()


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" for the closest choice, or nothing when none is close."""
    lowered = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), lowered, n=1, cutoff=0.7)
    close = close or [choice for choice in lowered if word and choice.startswith(word.lower())]
    return f" Did you mean {prefix}{lowered[close[0]]}?" if close else ""


def import_extra(package: str, needed_for: str, install: str | None = None) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UsageError(f"{needed_for} needs {package}. Install it with: pip install {install or package}") from None
