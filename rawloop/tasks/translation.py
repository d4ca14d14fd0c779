"""For recipes copied from 0.1. These now live in `rawloop.text.translation`."""

from rawloop.text.translation import pair_column, set_decoding, set_languages, text_metric_names, text_metrics

__all__ = ["pair_column", "set_decoding", "set_languages", "text_metric_names", "text_metrics"]
