"""For recipes copied from 0.1. These now live in `rawloop.text.own_rows`."""

from rawloop.text.own_rows import collated_source

__all__ = ["collated_source"]
