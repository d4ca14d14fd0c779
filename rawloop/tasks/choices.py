"""For recipes copied from 0.1. These now live in `rawloop.text.choices`."""

from rawloop.text.choices import ChoiceFlags, candidate_rows, read_choices_or_examples, score

__all__ = ["ChoiceFlags", "candidate_rows", "read_choices_or_examples", "score"]
