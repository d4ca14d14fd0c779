"""The generations that a language-model recipe logs at each evaluation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rawloop.data.cache import Rows
from rawloop.data.prepare import spread
from rawloop.models.decoder import prompt_tokens
from rawloop.packing import IGNORE

Generate = Callable[..., list[list[int]]]  # as `continue_prompts`, with its model already given


@torch.no_grad()
def sample_replies(
    generate: Generate,
    valid: Rows,
    tokenizer: Any,
    *,
    stops: Sequence[int] | None,
    prompts: Sequence[str],
    count: int,
    max_new_tokens: int,
    seed: int,
) -> list[dict[str, Any]]:
    """Sample `count` times from each prompt, or else answer so many held-out rows greedily. Every rank must call it.

    `stops` are the tokens that end a reply.
    """
    starts = [prompt_tokens(text, tokenizer) for text in prompts for _ in range(count)]
    if not prompts:
        shown = spread(valid, count)
        for tokens, labels in zip(shown["input_ids"], shown["labels"], strict=True):
            first_target = 1 + int((labels[1:] != IGNORE).argmax())
            prompt_length = first_target if first_target > 1 else min(8, len(tokens) // 2)  # a text has no prompt
            starts.append(tokens[:prompt_length].tolist())
    if not starts:
        return []
    torch.manual_seed(seed)  # every rank draws the same, so under FSDP they all stop together
    replies = generate(starts, max_new_tokens=max_new_tokens, do_sample=bool(prompts))
    return [
        {
            "prompt": tokenizer.decode(start),
            "text": tokenizer.decode(reply, skip_special_tokens=True),
            "stopped": reply[-1] in (stops or ()),
        }
        for start, reply in zip(starts, replies, strict=True)
    ]


@torch.no_grad()
def sample_steered(
    generate: Generate,
    judge: Callable[[str], float] | None,
    tokenizer: Any,
    *,
    prompts: Sequence[str],
    count: int,
    max_new_tokens: int,
    seed: int,
) -> list[dict[str, Any]]:
    """Sample from the prompts, or from nothing, with `toward` set to each class in turn. Every rank must call it."""
    texts = [text for text in prompts or [""] for _ in range(count)]
    starts = [prompt_tokens(text, tokenizer) for text in texts]
    torch.manual_seed(seed)  # every rank draws the same, so under FSDP they all stop together
    rows: list[dict[str, Any]] = []
    for toward in (0, 1) if texts else ():
        replies = generate(starts, toward=toward, max_new_tokens=max_new_tokens, do_sample=True, no_repeat_ngram_size=4)
        for text, reply in zip(texts, tokenizer.batch_decode(replies, skip_special_tokens=True), strict=True):
            verdict = {"class_1_probability": judge(text + reply)} if judge else {}
            rows.append({"toward": toward, "prompt": text, "text": reply, **verdict})
    return rows
