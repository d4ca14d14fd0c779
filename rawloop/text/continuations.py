"""Continue prompts with rawloop's own sampler, where transformers' `generate` would otherwise be called."""

from collections.abc import Sequence
from typing import Any

import torch

from rawloop.distributed import gather_in_order, rank_and_world
from rawloop.errors import UsageError
from rawloop.models.loading import positions_of
from rawloop.models.probes import try_row_attention
from rawloop.sampling.sampler import sample_groups

# The entries of a generation config that the sampler follows, that its options replace, or that change no token.
HARMLESS = {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_length", "max_new_tokens"}
HARMLESS |= {"num_beams", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "cache_implementation"}
HARMLESS |= {"output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"}


def suits_sampler(model: Any) -> bool:
    """Whether the sampler has a cache for this model, whose generation config has no rule that the sampler lacks."""
    rules = {name for name, value in model.generation_config.to_diff_dict().items() if value}
    return rules <= HARMLESS and try_row_attention(model) is None


def sample_continuations(
    model: Any, prompts: Sequence[Sequence[int]], *, do_sample: bool = False, **options: Any
) -> list[list[int]]:
    """Return each prompt's new tokens, up to and with the one that stopped it. Every rank must call it.

    All ranks give the same prompts, and each continues its share. The seeds come from torch's generator, so seed
    that alike on all ranks. Without `do_sample` it takes the likeliest tokens. `options` go to `sample_groups`.
    """
    if (longest := max(map(len, prompts))) >= positions_of(model.config):
        raise UsageError(f"A prompt of {longest} tokens fills all of this model's positions.")
    rank, world = rank_and_world()
    seeds = torch.randint(2**31, (len(prompts), 1)).tolist()
    options |= {"max_length": positions_of(model.config)} | ({} if do_sample else {"temperature": 0})
    groups = sample_groups(model, prompts[rank::world], seeds[rank::world], count=1, **options)
    return gather_in_order({at: reply for at, (reply,) in zip(range(rank, len(prompts), world), groups, strict=True)})
