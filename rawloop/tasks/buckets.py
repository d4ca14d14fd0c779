"""For recipes copied from 0.1. These now live in `rawloop.text.buckets`."""

from rawloop.text.buckets import choose_buckets, cut_into_buckets

__all__ = ["choose_buckets", "cut_into_buckets"]
