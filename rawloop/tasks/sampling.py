"""For recipes copied from 0.1. The functions in `rawloop.text` take plain values instead of the settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from rawloop.data.cache import Rows
from rawloop.text import sampling


@contextmanager
def evaluating(summed_loss: nn.Module) -> Iterator[None]:
    summed_loss.eval()
    yield
    summed_loss.train()


def sample_replies(summed_loss: Any, valid: Rows, tokenizer: Any, args: Any) -> list[dict[str, Any]]:
    stops = summed_loss.model.generation_config.eos_token_id
    with evaluating(summed_loss):
        return sampling.sample_replies(summed_loss.generate, valid, tokenizer, stops=stops, **_options(args))


def sample_steered(summed_loss: Any, judge: Any, tokenizer: Any, args: Any) -> list[dict[str, Any]]:
    generate = partial(summed_loss.generate, gamma=args.director_gamma_generate)
    with evaluating(summed_loss):
        return sampling.sample_steered(generate, judge, tokenizer, **_options(args))


def _options(args: Any) -> dict[str, Any]:
    return {
        "prompts": args.sample_prompts,
        "count": args.num_samples,
        "max_new_tokens": args.max_new_tokens,
        "seed": args.seed,
    }
