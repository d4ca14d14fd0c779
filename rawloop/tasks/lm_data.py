"""For recipes copied from 0.1. These now live in `rawloop.text.lm_data`."""

from rawloop.text.lm_data import METRICS, LanguageDataFlags, load_data, preview, score, train_on_everything

__all__ = ["METRICS", "LanguageDataFlags", "load_data", "preview", "score", "train_on_everything"]
