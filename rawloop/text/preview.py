"""What --preview prints for a language model's rows."""

import json
from typing import Any

import numpy as np

from rawloop.data.cache import BRANCHES, Rows
from rawloop.data.mixing import for_each_source
from rawloop.data.prepare import spread_numbers
from rawloop.errors import say
from rawloop.loss import IGNORE
from rawloop.text.chat import pairs


@for_each_source
def preview(data: Rows, tokenizer: Any) -> None:
    """Print a few rows as the model will see them, with the trained tokens marked."""
    has_labels = "labels" in data.columns
    has_pairs = not has_labels and "parts" in data.columns
    for row in spread_numbers(data, 3 if has_pairs else 5):
        tokens = data["input_ids"][row]
        if has_labels:
            trained = np.append(False, data["labels"][row][1:] != IGNORE)
            text = _marked(tokens, trained, data[BRANCHES][row] if BRANCHES in data.columns else [], tokenizer)
            say(f"\n{len(tokens)} tokens, {trained.sum()} [[trained]]:\n{text}")
        elif has_pairs:
            prompt = pairs.prompt_in(data, row)
            say(f"\n{len(prompt)} tokens of prompt:\n{tokenizer.decode(prompt.tolist())}")
            for side, (answer, scored, forks) in zip(pairs.SIDES, pairs.answers_in(data, row), strict=True):
                say(f"{scored.sum()} {side}: {_marked(answer, scored, forks, tokenizer)}")
        else:
            say(f"\n{len(tokens)} tokens:\n{tokenizer.decode(tokens.tolist())}")
            say(f"The reward function gets the fields {', '.join(json.loads(data['fields'][row]))}.")
    total = f"; {data['targets'].scalars().sum():,} trained tokens" if has_labels else ""
    say(f"\n{data.summary()}{total}")


def _marked(tokens: np.ndarray, trained: np.ndarray, branches: Any, tokenizer: Any) -> str:
    """Return the tokens' text, with those that are trained in double brackets."""
    forks = dict(np.reshape(branches, (-1, 2)).tolist())
    changes = np.flatnonzero(np.diff(trained)) + 1
    text, starts = "", sorted({0, *changes.tolist(), *forks})
    for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
        # Decoded alone, a run would lose the space before its first word.
        before, with_it = (tokenizer.decode(tokens[max(start - 1, 0) : end].tolist()) for end in (start, stop))
        run = with_it[len(before) :]
        if not with_it.startswith(before):  # a character is split between the two
            run = tokenizer.decode(tokens[start:stop].tolist())
        if start in forks:
            text += f"\n(what follows goes on from position {forks[start]}, and does not see the rest)\n"
        text += f"[[{run}]]" if trained[start] else run
    return text
