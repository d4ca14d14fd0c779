"""A step's groups of replies: sample and score them, and cut them into micro-batches."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from rawloop.checkpoint.adapters import stock_model
from rawloop.cutting import cut_step
from rawloop.data.cache import Rows
from rawloop.models.forward import shares_starts
from rawloop.models.row_attention import is_flat
from rawloop.sampling.kv_cache import Reply
from rawloop.sampling.sampler import Sampler
from rawloop.text.rl.rewards import Reward, RewardError, scored
from rawloop.text.rl.workers import Timer, side_by_side


def sample_scored(
    model: Any,
    data: Rows,
    rows: Sequence[int],
    seeds: Sequence[Sequence[int]],
    *,
    reward: Reward,
    tokenizer: Any,
    reward_threads: int = 1,
    waiting: Timer = nullcontext,
    **sampling: Any,
) -> list[Any]:
    """Return for each row a group of scored replies, for `rewards.gathered`. `sampling` goes to the `Sampler`.

    A reply is scored as soon as it stops, while the others are sampled. The wait after that is spent in `waiting()`.
    """
    starts = [data["input_ids"][row] for row in rows]
    sampler, prompts = Sampler(model, starts, seeds, **sampling), [tokenizer.decode(ids.tolist()) for ids in starts]

    def score(reply: Reply) -> Any:
        at = reply.prompt
        result = scored(reply.tokens, prompts[at], reward, data, rows[at], tokenizer, sampler.stop_tokens)
        return result if isinstance(result, RewardError) else result | {"logprobs": reply.logprobs}

    with side_by_side(reward_threads, waiting) as start:
        results: dict[tuple[int, int], Any] = {}
        while stopped := sampler.run():
            results |= {(reply.prompt, reply.number): start(score, reply) for reply in stopped}
        return [[results[at, number]() for number in range(sampling["count"])] for at in range(len(rows))]


def cut_groups(
    model: Any, groups: list[int], sizes: np.ndarray, lengths: np.ndarray, *, max_rows: int, **options: Any
) -> list[list[int]]:
    """As `cut_step` for these groups, but a micro-batch lists replies, numbered through all the step's groups.

    A model that computes a prompt once gets whole groups, whose tokens are `sizes`. Any other gets single replies,
    whose tokens with their prompt are `lengths`, as `[groups, replies]`.
    """
    numbers, model = np.arange(lengths.size).reshape(lengths.shape), stock_model(model)
    if shares_starts(model):
        parts = cut_step(groups, sizes, max_rows=max_rows, packed=True, **options)
        return [numbers[part].flatten().tolist() for part in parts]
    replies, max_replies = numbers[groups].flatten().tolist(), min(max_rows * lengths.shape[1], lengths.size)
    return cut_step(replies, lengths.flatten(), max_rows=max_replies, packed=is_flat(model), **options)
