"""Show that long preparation is under way: as a bar on a terminal, and as a line now and then in a pipe or a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 10


def progress(items: Iterable[T], doing: str, *, total: int | None = None, unit: str = "rows") -> Iterator[T]:
    """Yield the items, and report on standard error how many are done.

    Any rank may report, because only the one that came first does the work while the others wait for it.
    """
    if sys.stderr.isatty():
        yield from tqdm(items, doing, total, leave=False, unit=f" {unit}", unit_scale=True, delay=1)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            out_of = f" of {total:,}" if total else ""
            print(f"{doing}: {done:,}{out_of} {unit}", file=sys.stderr, flush=True)
            last_line = time.monotonic()
