"""For recipes copied from 0.1. These now live in `rawloop.text.scratch_mbart`."""

from rawloop.text.scratch_mbart import compact_mbart, train_tokenizer

__all__ = ["compact_mbart", "train_tokenizer"]
