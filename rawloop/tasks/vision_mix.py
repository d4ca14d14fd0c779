"""For recipes copied from 0.1. These now live in `rawloop.vision.mix`."""

from rawloop.vision.mix import Mix, Tally, load_data, preview

__all__ = ["Mix", "Tally", "load_data", "preview"]
