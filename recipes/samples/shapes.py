"""For recipes copied from 0.1. These now live in `rawloop.samples.shapes`."""

from rawloop.samples.shapes import build_sample

__all__ = ["build_sample"]
