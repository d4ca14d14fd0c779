"""The generations that a language-model recipe logs at each evaluation."""

import json
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch

from rawloop.data.cache import Rows
from rawloop.data.prepare import spread_numbers
from rawloop.models.decoder import prompt_tokens
from rawloop.packing import IGNORE
from rawloop.text.chat.reasoning import read_reply, tags_of

Generate = Callable[..., list[list[int]]]  # `sample_continuations` or `continue_prompts`, with its model given
TEXT_PROMPT_TOKENS = 8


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

    Each sample has its `prompt`, its `text`, and whether it `stopped` with one of the tokens in `stops`. That of a row
    also has the `row`'s number in `valid`, the `reference` reply, and the `fields` that the row has in its file.
    """
    stops = stops or ()

    def text_of(reply: Sequence[int]) -> str:
        return tokenizer.decode([*takewhile(lambda token: token not in stops, reply)])  # <think> may be a special token

    starts = [prompt_tokens(text, tokenizer) for text in prompts for _ in range(count)]
    samples: list[dict[str, Any]] = [{} for _ in starts]
    for row in [] if prompts else spread_numbers(valid, count).tolist():
        start, reference = _prompt_and_reply(valid["input_ids"][row].tolist(), valid["labels"][row].tolist(), tokenizer)
        fields = json.loads(valid["fields"][row]) if "fields" in valid.columns else {}
        starts.append(start)
        samples.append({"row": row, "reference": text_of(reference), "fields": fields})
    if not starts:
        return []
    torch.manual_seed(seed)  # the same on every rank
    replies = generate(starts, max_new_tokens=max_new_tokens, do_sample=bool(prompts))
    for sample, start, reply in zip(samples, starts, replies, strict=True):
        prompt = tokenizer.decode(start)
        text = read_reply(text_of(reply), prompt, tags_of(tokenizer))  # as a reward gets it
        sample |= {"prompt": prompt, "text": text, "stopped": reply[-1] in stops}
    return samples


def _prompt_and_reply(tokens: list[int], labels: list[int], tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return what precedes a row's first reply, and that reply. A text has no prompt, so its first tokens serve."""
    start = next(at for at in range(1, len(labels)) if labels[at] != IGNORE)
    if start == 1 and (labels[0] != IGNORE or tokens[0] == tokenizer.bos_token_id):
        start = min(TEXT_PROMPT_TOKENS, len(tokens) // 2)
    return tokens[:start], [*takewhile(lambda label: label != IGNORE, labels[start:])]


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
