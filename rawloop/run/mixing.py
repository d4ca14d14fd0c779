"""The flags that mix several sources of training rows."""

from dataclasses import dataclass

from rawloop.run.flags import Flags


@dataclass
class MixFlags(Flags):
    """The flags that `Plan.rows_at` honours."""
