"""For `token_rows`: language-model examples of each layout to tokens and labels."""

import json
from collections import Counter
from typing import Any

from rawloop.data.cache import BRANCHES, Columns
from rawloop.data.long_texts import plain_tokens, within_reach
from rawloop.data.prepare import PIECE_CHARS
from rawloop.loss import IGNORE
from rawloop.text.chat.control import BREAK, ControlStrings, control_strings
from rawloop.text.chat.fitting import both_ends, fit_messages
from rawloop.text.chat.messages import Extras, Messages
from rawloop.text.chat.render import Chat, as_meant, encode_chat
from rawloop.text.chat.template import ChatTemplate


def stored(messages: Messages, extras: Extras) -> Any:
    """Return a conversation as the JSON value that rows keep."""
    return {"messages": messages, **extras} if messages and extras else messages


def restored(text: str) -> tuple[Messages, Extras]:
    value = json.loads(text)
    return (value.pop("messages"), value) if isinstance(value, dict) else (value, {})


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
        examples = [_labelled(row, max_length) for row in rows]
    lengths = lengths or [len(tokens) for tokens, _ in examples]
    counts[f"cut to {max_length} tokens"] += sum(length > max_length for length in lengths)
    return _columns([(tokens[:max_length], labels[:max_length]) for tokens, labels in examples])


def encode_chats(
    batch: Columns,
    counts: Counter[str],
    tokenizer: Any,
    *,
    template: str,
    date: str,
    control: str,
    max_length: int,
    truncate: str,
) -> Columns:
    """`template` is the tokenizer's own. It is passed so that the cache's key holds it."""
    chat_template, examples, branches = ChatTemplate(tokenizer, date=date), [], []
    for messages, extras in map(restored, batch["example"]):
        (messages,), extras = as_meant([messages], extras, chat_template, control, counts)
        replies = (at for at, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1))
        first = 0 if truncate == "end" else next(replies, 0)
        (chat,), _ = encode_endings(messages[:first], [messages[first:]], extras, chat_template, max_length, counts)
        examples.append(_masked(chat.tokens, chat.trained))
        branches.append(chat.branches())
    return {**_columns(examples), BRANCHES: branches}


def encode_endings(
    prompt: Messages,
    endings: list[Messages],
    extras: Extras,
    template: ChatTemplate,
    max_length: int,
    counts: Counter[str],
) -> tuple[list[Chat], list[Messages]]:
    """Return the prompt with each ending, within `max_length`, and the messages that those tokens come from.

    The prompt gives way first, down to a quarter of the row. Only then does an ending lose its end.
    """
    prompt = [turn | {"content": both_ends(turn["content"], max_length)} for turn in prompt]
    endings = [
        [turn | {"content": within_reach([turn["content"]], max_length)[0]} for turn in turns] for turns in endings
    ]
    chats = [encode_chat(prompt + ending, template, extras) for ending in endings]
    counts.update(sorted(set().union(*(chat.notes for chat in chats))))
    is_cut = False
    if (
        prompt
        and all(chat.tokens for chat in chats)
        and (longest := max(max(c.positions) + 1 for c in chats)) > max_length
    ):
        size = chats[0].trained.index(True)
        if is_cut := size > (room := max(max_length - (longest - size), max_length // 4)):
            prompt = fit_messages(prompt, extras, template, room)
            chats = [encode_chat(prompt + ending, template, extras) for ending in endings]
    kept = [chat.cut(max_length) for chat in chats]
    counts[f"cut to {max_length} tokens"] += is_cut or any(
        len(some.tokens) < len(chat.tokens) for some, chat in zip(kept, chats, strict=True)
    )
    return kept, [prompt + ending for ending in endings]


def without_own_stop(text: str, stops: tuple[str, ...]) -> str:
    """Return a text that ends with a stop string without the white space after it, and with that string whole."""
    trimmed = text.rstrip()
    for stop in stops:
        if trimmed.endswith(broken := stop[0] + BREAK + stop[1:]):
            return trimmed.removesuffix(broken) + stop
    return trimmed if trimmed.endswith(stops) else text


def stop_strings(tokenizer: Any, stops: list[int]) -> dict[int, str]:
    """Return those of these tokens that a text can spell."""
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if token in stops}


def _segments(
    examples: list[Any],
    counts: Counter[str],
    control: ControlStrings,
    eos: list[int],
    *,
    as_text: bool,
    formats: str,
    stops: list[int],
    is_pair: bool = False,
) -> list[list[tuple[list[int], bool]]]:
    """Tokenise each segment alone, as a prompt is when generating, so that no token straddles a boundary."""
    tokenizer = control.tokenizer
    closing = stop_strings(tokenizer, eos + stops)
    spelt = tuple(closing.values()) if eos and not as_text else ()
    for segment in (segment for example in examples for segment in example if segment[2]):
        segment[0] = without_own_stop(segment[0], spelt)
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
                (some + eos * (ends and some[-1:] != eos and not (some and some[-1] in closing)), trained)
                for some, (_, trained, ends) in zip(tokens, example, strict=True)
            ]
        )
    return rows


def _columns(examples: list[tuple[list[int], list[int]]]) -> Columns:
    return {
        "input_ids": [tokens for tokens, _ in examples],
        "labels": [labels for _, labels in examples],
        "targets": [[len(labels[1:]) - labels[1:].count(IGNORE)] for _, labels in examples],
    }


def _labelled(row: list[tuple[list[int], bool]], max_length: int) -> tuple[list[int], list[int]]:
    tokens: list[int] = []
    labels: list[int] = []
    for some, trained in row:
        tokens += some[:max_length]
        labels += some[:max_length] if trained else [IGNORE] * min(len(some), max_length)
    return tokens, labels


def _masked(tokens: list[int], trained: list[bool]) -> tuple[list[int], list[int]]:
    return tokens, [token if wanted else IGNORE for token, wanted in zip(tokens, trained, strict=True)]


def _shorten_prompt(
    row: list[tuple[list[int], bool]], max_length: int, *, keep_end: bool
) -> list[tuple[list[int], bool]]:
    """A long completion may not push the prompt below a quarter of the row; beyond that it loses its own end."""
    start, (prompt, _), completion = row
    room = max(max_length - len(start[0]) - len(completion[0]), max_length // 4)
    return [start, (prompt[-room:] if keep_end else prompt[:room], False), completion]
