"""For `token_rows`: language-model examples of each layout to tokens and labels."""

import json
from collections import Counter
from typing import Any

import numpy as np

from rawloop.data.cache import BRANCHES, Columns
from rawloop.data.prepare import PIECE_CHARS
from rawloop.loss import IGNORE
from rawloop.text.chat import encode_chat
from rawloop.text.control import AS_TEXT, AS_TOKENS, ControlStrings, control_strings
from rawloop.text.long_texts import plain_tokens, within_reach
from rawloop.text.template import ChatTemplate


def encode_stream(
    batch: Columns, counts: Counter[str], tokenizer: Any, *, bos: list[int], eos: list[int], **reading: Any
) -> Columns:
    examples = [*map(json.loads, batch["example"])]
    documents = [row[0][0] for row in _segments(examples, counts, control_strings(tokenizer), eos, **reading)]
    # A long document comes in pieces that do not know which is first, so the BOS follows the previous end.
    return {
        "input_ids": [
            tokens[bool(bos) and tokens[:1] == bos and len(tokens) > 1 :] + bos * (example[0][2] and bos != eos)
            for tokens, example in zip(documents, examples, strict=True)
        ]
    }


def encode_rows(
    batch: Columns,
    counts: Counter[str],
    tokenizer: Any,
    *,
    layout: str,
    bos: list[int],
    eos: list[int],
    max_length: int,
    truncate: str,
    **reading: Any,
) -> Columns:
    examples = [*map(json.loads, batch["example"])]
    lengths = None
    if layout != "input_ids":
        rows, is_pair = [], layout in ("prompt_completion", "choices")
        segments = _segments(examples, counts, control_strings(tokenizer), eos, is_pair=is_pair, **reading)
        for (first, trained), *others in segments:
            has_bos = bool(bos) and first[:1] == bos  # text that was formatted beforehand
            rows.append([(bos, False), (first[has_bos:], trained), *others])
        lengths = [sum(len(tokens) for tokens, _ in row) for row in rows]
        if layout == "choices":  # a question must keep its end, and every answer must be there to be scored
            truncate = "start"
        if truncate != "end" and is_pair:
            rows = [_shorten_prompt(row, max_length, keep_end=truncate == "start") for row in rows]
        flat = [[(token, trained) for tokens, trained in row for token in tokens[:max_length]] for row in rows]
        examples = [_masked([token for token, _ in row], [trained for _, trained in row]) for row in flat]
    lengths = lengths or [len(tokens) for tokens, _ in examples]
    counts[f"cut to {max_length} tokens"] += sum(length > max_length for length in lengths)
    return _columns([(tokens[:max_length], labels[:max_length]) for tokens, labels in examples])


def encode_chats(
    batch: Columns, counts: Counter[str], tokenizer: Any, *, template: str, date: str, as_text: bool, max_length: int
) -> Columns:
    """`template` is the tokenizer's own. It is passed so that the cache's key holds it."""
    chat_template, examples, branches = ChatTemplate(tokenizer, date=date), [], []
    for example in map(json.loads, batch["example"]):
        protected = chat_template.control.protect(example)
        if protected != example:
            counts[AS_TEXT if as_text else AS_TOKENS] += 1
        example = protected if as_text else example
        messages, tools = (example["messages"], example["tools"]) if isinstance(example, dict) else (example, None)
        for message in messages:
            if isinstance(message.get("content"), str):
                (message["content"],) = within_reach([message["content"]], max_length)
        chat = encode_chat(messages, chat_template, tools)
        counts.update(sorted(chat.notes))
        # `max_length` limits what a token sees. Branches come on top of that, up to as many tokens again.
        kept = [at for at, position in enumerate(chat.positions) if position < max_length][: 2 * max_length]
        counts[f"cut to {max_length} tokens"] += len(kept) < len(chat.tokens)
        examples.append(_masked([chat.tokens[at] for at in kept], [chat.trained[at] for at in kept]))
        positions = np.array(chat.positions, int)[kept]
        starts = np.flatnonzero(np.diff(positions) != 1) + 1
        branches.append(np.stack([starts, positions[starts]], axis=1).flatten().tolist())
        counts["whose earlier replies the template rewrites, so that each is trained in its own context"] += (
            len(starts) > 0
        )
    return {**_columns(examples), BRANCHES: branches}


def _segments(
    examples: list[Any],
    counts: Counter[str],
    control: ControlStrings,
    eos: list[int],
    *,
    as_text: bool,
    formats: str,
    is_pair: bool = False,
) -> list[list[tuple[list[int], bool]]]:
    """Tokenise each segment alone, as a prompt is when generating, so that no token straddles a boundary."""
    tokenizer = control.tokenizer
    closing = tokenizer.eos_token if eos and not as_text else None
    for segment in (segment for example in examples for segment in example):
        if closing and segment[2] and segment[0].rstrip().endswith(closing):
            segment[0] = segment[0].rstrip()
    pieces = iter(plain_tokens(tokenizer, [text for example in examples for text, _, _ in example]))
    rows = []
    for example in examples:
        texts, tokens = [text for text, _, _ in example], [next(pieces) for _ in example]
        reader = control.choose(texts, counts, as_text=as_text, format=formats)
        if is_pair and control.adds_a_space and sum(map(len, texts)) <= PIECE_CHARS:
            tokens = [*control.join(reader, *texts)]
        elif reader is not tokenizer:
            tokens = plain_tokens(reader, texts)
        # Text that was formatted beforehand may have its own EOS.
        rows.append(
            [
                (some + eos * (ends and some[-1:] != eos), trained)
                for some, (_, trained, ends) in zip(tokens, example, strict=True)
            ]
        )
    return rows


def _columns(examples: list[tuple[list[int], list[int]]]) -> Columns:
    return {
        "input_ids": [tokens for tokens, _ in examples],
        "labels": [labels for _, labels in examples],
        "targets": [[sum(label != IGNORE for label in labels[1:])] for _, labels in examples],
    }


def _masked(tokens: list[int], trained: list[bool]) -> tuple[list[int], list[int]]:
    return tokens, [token if wanted else IGNORE for token, wanted in zip(tokens, trained, strict=True)]


def _shorten_prompt(
    row: list[tuple[list[int], bool]], max_length: int, *, keep_end: bool
) -> list[tuple[list[int], bool]]:
    """A long completion may not push the prompt below a quarter of the row; beyond that it loses its own end."""
    start, (prompt, _), completion = row
    room = max(max_length - len(start[0]) - len(completion[0]), max_length // 4)
    return [start, (prompt[-room:] if keep_end else prompt[:room], False), completion]
