"""Which column or field the user means."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rawloop.errors import UsageError, suggest


@dataclass(frozen=True)
class Column:
    """A column to read: any flag that names it, that flag's value, and the names to look for when it has none."""

    flag: str
    given: str | None = None
    usual: tuple[str, ...] = ()
    optional: bool = False  # a file or a record that lacks it gives None
    hint: str = ""  # for the error if it is not found

    @property
    def number(self) -> int | None:
        return int(self.given) if self.given is not None and re.fullmatch("[0-9]{1,9}", self.given) else None

    def find(self, names: Sequence[str], where: str) -> int | None:
        """Return its position among `names`. Case and spacing matter only if they tell two names apart."""
        if self.number is not None:
            return self.number if self.number < len(names) else None
        for wanted in self.usual if self.given is None else [self.given]:
            matches = [index for index, name in enumerate(names) if name == wanted]
            matches = matches or [index for index, name in enumerate(names) if loosely(name) == loosely(wanted)]
            if len(matches) > 1:
                raise UsageError(f"{where}: {len(matches)} columns are named {wanted!r}. Give --{self.flag} a number.")
            if matches:
                return matches[0]
        return None

    def missing(self, names: Iterable[str], where: str) -> UsageError:
        names = list(names)
        found = f"Found: {', '.join(repr(name[:40]) for name in names[:20])}."
        if self.given is None and not self.flag:
            return UsageError(f"{where}: expected a column named {' or '.join(self.usual)}. {found}")
        if self.given is None:
            return UsageError(f"{where}: give --{self.flag}, as a name or a number counted from 0. {found}{self.hint}")
        return UsageError(f"{where}: no column {self.given!r} for --{self.flag}. {found}{suggest(self.given, names)}")


def loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
