"""For recipes copied from 0.1. These now live in `rawloop.text.classify`."""

from rawloop.text.classify import ClassifyFlags, load_data, metric_names, preview, score

__all__ = ["ClassifyFlags", "load_data", "metric_names", "preview", "score"]
