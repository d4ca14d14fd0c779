"""For recipes copied from 0.1. These now live in `rawloop.text.tagging`."""

from rawloop.text.tagging import METRICS, TaggingFlags, load_data, named_spans, preview, score

__all__ = ["METRICS", "TaggingFlags", "load_data", "named_spans", "preview", "score"]
