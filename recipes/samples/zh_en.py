"""For recipes copied from 0.1. These now live in `rawloop.samples.zh_en`."""

from rawloop.samples.zh_en import pairs

__all__ = ["pairs"]
