"""Continue prompts with transformers' `generate`, so that each gets what it would get alone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rawloop.errors import UsageError
from rawloop.models.decoder import generating, padded_prompts
from rawloop.models.loading import positions_of
from rawloop.models.rope import rope_reach
from rawloop.packing import to_device
from rawloop.sampling.uncached import has_good_cache

COUNT_PADDING = ("min_length", "no_repeat_ngram_size")  # settings of `generate` that may count it as prompt


def continue_prompts(model: Any, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
    """Generate from prompts of any lengths. Return the new tokens of each, up to and with the one that stopped it."""
    if (longest := max(map(len, prompts))) >= positions_of(model.config):
        raise UsageError(f"A prompt of {longest} tokens fills all of this model's positions.")
    replies: dict[int, list[list[int]]] = {}
    with generating(model):
        for batch in _batches(model, [*map(len, prompts)], options):
            rows = _generate(model, [prompts[at] for at in batch], options)
            each = len(rows) // len(batch)  # more than one with `num_return_sequences`
            replies |= {at: rows[place * each : (place + 1) * each] for place, at in enumerate(batch)}
    return [reply for at in range(len(prompts)) for reply in replies[at]]


def _batches(model: Any, lengths: list[int], options: dict[str, Any]) -> list[list[int]]:
    """Prompts of different lengths are padded into one batch only if that changes nothing for any of them."""
    counts_padding = any(options.get(name, getattr(model.generation_config, name)) for name in COUNT_PADDING)
    may_pad = len(set(lengths)) > 1 and not counts_padding and has_good_cache(model)
    batches = defaultdict(list)
    for at, length in enumerate(lengths):
        reach, end = rope_reach(model, length), length + options["max_new_tokens"]
        meets_a_limit = end > min(reach, positions_of(model.config))
        batches[("length", length) if meets_a_limit or not may_pad else ("reach", reach)].append(at)
    return [*batches.values()]


def _generate(model: Any, prompts: Sequence[Sequence[int]], options: dict[str, Any]) -> list[list[int]]:
    inputs = padded_prompts(prompts, 0, "left")
    # Some versions of transformers count padding in a repetition penalty, so pad with a token that is in the prompt.
    first_tokens = torch.tensor([[int(prompt[0])] for prompt in prompts])
    inputs["input_ids"] = inputs["input_ids"].where(inputs["attention_mask"].bool(), first_tokens)
    width = inputs["input_ids"].shape[1]
    room = min(options["max_new_tokens"], positions_of(model.config) - width)
    options = options | {"max_new_tokens": room, "max_length": None}
    rows = model.generate(**to_device(inputs, model.device), **options)[:, width:].tolist()
    stops = np.atleast_1d(model.generation_config.eos_token_id).tolist()
    ends = [next((at + 1 for at, token in enumerate(row) if token in stops), len(row)) for row in rows]
    return [row[:end] for row, end in zip(rows, ends, strict=True)]
