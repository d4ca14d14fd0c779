"""Examples of every kind to columns of tokens."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from rawloop.data.cache import BRANCHES, Columns
from rawloop.data.long_texts import plain_tokens, within_reach
from rawloop.data.prepare import PIECE_CHARS
from rawloop.errors import UsageError
from rawloop.loss import IGNORE
from rawloop.text.chat import pairs
from rawloop.text.chat.control import BREAK, control_strings
from rawloop.text.chat.example import Example, dumps, ends_with_eos, is_trained, loads, one_ending
from rawloop.text.chat.fitting import both_ends, fit_messages, fit_tokens, prompt_room
from rawloop.text.chat.messages import Extras, Messages, only_read
from rawloop.text.chat.render import Chat, as_meant, encode_chat, render_prompt
from rawloop.text.chat.template import DEFAULT_DATE, ChatTemplate

Row = dict[str, Any]
Pieces = list[list[int]]  # the tokens of one sequence of plain text, turn by turn


@dataclass(frozen=True)
class Encoding:
    """All that decides an example's tokens, besides the tokenizer's vocabulary. It is part of the cache's key."""

    max_length: int
    bos: list[int]  # what plain text starts with: one token or none
    eos: list[int]  # what each of its replies ends with
    stops: list[int]  # the model's stop tokens; a reply that ends with one gets no EOS
    empty_prompt: list[int]  # what the answers of a pair follow if they share nothing
    template: str  # the tokenizer's chat template
    control: str  # as --control_strings
    truncate: str = "end"  # as --truncate, or "middle" for the middle of the prompt
    formats: str = ""  # the format flags, joined; their special strings are always tokens
    date: str = DEFAULT_DATE
    tools: list[dict[str, Any]] | None = None  # shown to each prompt of an episode


def encode(batch: Columns, counts: Counter[str], tokenizer: Any, *, layout: str, encoding: Encoding) -> Columns:
    """Return the columns of tokens for a batch of one file's examples, and count what is cut or left out.

    With no ending, that is `input_ids`, which is empty if the prompt cannot be made to fit. With one, there are
    `labels` and a count of `targets` too. With two, see `pairs.EMPTY`.
    """
    examples = [*map(loads, batch["example"])]
    if layout == "turns":  # in a transcript, the first turn is tokenised and cut like any other
        examples = [replace(example, prompt=[]) for example in examples]
    if layout == "choices":  # a question must keep its end, and every answer must be there to be scored
        encoding = replace(encoding, truncate="start")

    if layout == "input_ids":
        replies, limit = [example.wholes[0][0] for example in examples], encoding.max_length
        counts[f"cut to {limit} tokens"] += sum(len(reply["input_ids"]) > limit for reply in replies)
        rows = [_labelled(reply["input_ids"][:limit], reply["labels"][:limit]) for reply in replies]
    elif layout == "messages":
        template = ChatTemplate(tokenizer, date=encoding.date)
        if examples[0].wholes:
            rows = [_chat_row(example, template, encoding, counts) for example in examples]
        else:
            rows = _chat_prompts(examples, template, encoding, counts)
    elif layout == "blocks":
        documents = _plain_sequences(examples, tokenizer, encoding, counts, in_blocks=True)
        rows = [{"input_ids": _joined(pieces)} for (pieces,) in documents]
    else:
        special = set(tokenizer.added_tokens_decoder)
        tokenised = zip(examples, _plain_sequences(examples, tokenizer, encoding, counts), strict=True)
        rows = [_plain_row(example, sequences, special, encoding, counts) for example, sequences in tokenised]
    return {name: [row[name] for row in rows] for name in rows[0]}


def chat_columns(chat: Chat) -> Row:
    """Return a row's columns for one conversation to train on."""
    labels = [token if trained else IGNORE for token, trained in zip(chat.tokens, chat.trained, strict=True)]
    return _labelled(chat.tokens, labels) | {BRANCHES: chat.branches()}


def restored(text: str) -> tuple[Messages, Extras]:
    """Return a stored conversation's messages, and what its template gets besides."""
    example = loads(text)
    return example.wholes[0], example.extras


def _chat_row(example: Example, template: ChatTemplate, encoding: Encoding, counts: Counter[str]) -> Row:
    """Return a conversation with one or two endings, within `max_length`."""
    example, max_length = _as_meant(example, template, encoding.control, counts), encoding.max_length
    prompt = [] if encoding.truncate == "end" else only_read(example.prompt)
    endings = [
        [turn | {"content": within_reach([turn["content"]], max_length)[0]} for turn in whole[len(prompt) :]]
        for whole in example.wholes
    ]
    prompt = _both_ends(prompt, max_length)
    chats = [encode_chat(prompt + ending, template, example.extras) for ending in endings]
    counts.update(sorted({note for chat in chats for note in chat.notes}))

    is_cut = False
    longest = max(max(chat.positions, default=-1) + 1 for chat in chats)
    if prompt and longest > max_length and all(chat.tokens for chat in chats):
        prompt_length = chats[0].trained.index(True)
        room = prompt_room(max_length, longest - prompt_length)
        if is_cut := prompt_length > room:
            prompt = fit_messages(prompt, example.extras, template, room)
            chats = [encode_chat(prompt + ending, template, example.extras) for ending in endings]
    kept = [chat.cut(max_length) for chat in chats]
    loses_its_end = any(len(short.tokens) < len(chat.tokens) for short, chat in zip(kept, chats, strict=True))
    counts[f"cut to {max_length} tokens"] += is_cut or loses_its_end
    if len(kept) == 1:
        return chat_columns(kept[0])
    return pairs.of_chats(kept, [prompt + ending for ending in endings], example.extras, template, max_length)


def _chat_prompts(
    examples: list[Example], template: ChatTemplate, encoding: Encoding, counts: Counter[str]
) -> list[Row]:
    """Return conversations that await a reply. Given `tools`, the column `chat` keeps each for its later turns."""
    room, tools, chats = encoding.max_length, encoding.tools, []
    for example in examples:
        if tools is not None and example.extras.get("tools"):
            raise UsageError("A row has tools, which nothing here could run. Remove that field, and see TOOLS.")
        if tools:
            example = replace(example, extras=example.extras | {"tools": tools})
        example = _as_meant(example, template, encoding.control, counts)
        chats.append((_both_ends(example.prompt, room), example.extras))
    texts = [render_prompt(messages, template, extras, counts) for messages, extras in chats]
    tokenised = plain_tokens(template.tokenizer, texts)  # much quicker than one at a time

    rows = []
    for (messages, extras), text, tokens in zip(chats, texts, tokenised, strict=True):
        if BREAK in text:
            tokens = template.control.tokens(text)
        if len(tokens) > room:
            messages = fit_messages(messages, extras, template, room)
            tokens = _if_it_fits(template.control.tokens(template.render(messages, extras, ask=True)), room, counts)
        kept = {} if tools is None else {"chat": dumps(one_ending(messages, extras))}
        rows.append({"input_ids": tokens, **kept})
    return rows


def _as_meant(example: Example, template: ChatTemplate, control: str, counts: Counter[str]) -> Example:
    (prompt, *wholes), extras = as_meant([example.prompt, *example.wholes], example.extras, template, control, counts)
    return replace(example, prompt=prompt, wholes=wholes, extras=extras)


def _both_ends(turns: Messages, max_length: int) -> Messages:
    return [turn | {"content": both_ends(turn["content"], max_length)} for turn in turns]


def _plain_row(
    example: Example, sequences: list[Pieces], special: set[int], encoding: Encoding, counts: Counter[str]
) -> Row:
    """Return plain text with no, one or two endings, within `max_length`."""
    max_length = encoding.max_length

    def shortened(prompt: list[int], rest: int) -> list[int]:
        return fit_tokens(prompt, prompt_room(max_length, rest), encoding.truncate, special)

    if len(example.wholes) == 1:
        bos, *pieces = sequences[0]
        length = len(bos) + sum(map(len, pieces))
        counts[f"cut to {max_length} tokens"] += length > max_length
        if example.prompt:
            pieces[0] = shortened(pieces[0], length - len(pieces[0]))
        labels = [IGNORE] * len(bos)
        for turn, piece in zip(example.wholes[0], pieces, strict=True):
            labels += piece if is_trained(turn) else [IGNORE] * len(piece)
        return _labelled(_joined([bos, *pieces])[:max_length], labels[:max_length])

    prompt, *wholes = map(_joined, sequences)
    if not wholes:
        is_long = len(prompt) > max_length
        return {"input_ids": _if_it_fits(shortened(prompt, 0), max_length, counts) if is_long else prompt}
    counts[f"cut to {max_length} tokens"] += max(map(len, wholes)) > max_length
    prompt, answers = pairs.split_texts(prompt, wholes)
    prompt = shortened(prompt, max(map(len, answers))) or encoding.empty_prompt
    return pairs.of_texts(prompt, answers, max_length)


def _plain_sequences(
    examples: list[Example], tokenizer: Any, encoding: Encoding, counts: Counter[str], *, in_blocks: bool = False
) -> list[list[Pieces]]:
    """Return the tokens of each example's sequences, with BOS and EOS.

    Each turn is tokenised alone, as a prompt is when generating, so that no token straddles a boundary.
    """
    control, as_text = control_strings(tokenizer), encoding.control == "text"
    added = tokenizer.added_tokens_decoder
    stop_strings = {token: added[token].content for token in added if token in encoding.eos + encoding.stops}
    own_stops = tuple(stop_strings.values()) if encoding.eos and not as_text else ()
    stops = {*encoding.eos, *stop_strings}

    def text_of(turn: dict[str, Any]) -> str:
        return _ending_at_its_stop(turn["content"], own_stops) if ends_with_eos(turn) else turn["content"]

    all_texts = [[text_of(turn) for turns in example.sequences() for turn in turns] for example in examples]
    tokenised = iter(plain_tokens(tokenizer, [text for texts in all_texts for text in texts]))
    results = []
    for example, texts in zip(examples, all_texts, strict=True):
        pieces = [next(tokenised) for _ in texts]
        reader = control.choose(texts, counts, as_text=as_text, format=encoding.formats)
        is_completion = len(example.wholes) == 1 and example.prompt
        if is_completion and control.adds_a_space and sum(map(len, texts)) <= PIECE_CHARS:
            pieces = [*control.join(reader, *texts)]
        elif reader is not tokenizer:
            pieces = plain_tokens(reader, texts)
        by_sequence = [pieces] if len(example.wholes) == 1 else [[piece] for piece in pieces]
        both = zip(example.sequences(), by_sequence, strict=True)
        results.append([_with_bos_and_eos(turns, own, stops, encoding, in_blocks) for turns, own in both])
    return results


def _with_bos_and_eos(turns: Messages, pieces: Pieces, stops: set[int], encoding: Encoding, in_blocks: bool) -> Pieces:
    """Return BOS as a piece of its own, then each turn's tokens. Text that has its own BOS or EOS gets no second."""
    bos, eos, closed = encoding.bos, encoding.eos, []
    for turn, piece in zip(turns, pieces, strict=True):
        has_own_stop = bool(piece) and piece[-1] in stops
        closed.append(piece + eos if ends_with_eos(turn) and not has_own_stop else piece)
    first, *others = closed
    has_own_bos = bool(bos) and first[:1] == bos
    if not in_blocks:
        return [bos, first[1:] if has_own_bos else first, *others]
    # A long document comes in parts that do not know which is first, so each BOS follows the previous document's end.
    next_bos = bos if ends_with_eos(turns[0]) and bos != eos else []
    return [first[1:] if has_own_bos and len(first) > 1 else first, next_bos]


def _ending_at_its_stop(text: str, stops: tuple[str, ...]) -> str:
    """If a text ends with a stop string, remove the white space after it, and undo `protect` on that string."""
    trimmed = text.rstrip()
    for stop in stops:
        if trimmed.endswith(protected := stop[0] + BREAK + stop[1:]):
            return trimmed.removesuffix(protected) + stop
    return trimmed if trimmed.endswith(stops) else text


def _if_it_fits(shortened: list[int], room: int, counts: Counter[str]) -> list[int]:
    counts[f"cut to {room} tokens"] += len(shortened) <= room
    return shortened if len(shortened) <= room else []


def _labelled(tokens: list[int], labels: list[int]) -> Row:
    predicted = labels[1:]  # nothing predicts the first token
    return {"input_ids": tokens, "labels": labels, "targets": [len(predicted) - predicted.count(IGNORE)]}


def _joined(pieces: Pieces) -> list[int]:
    return [*chain.from_iterable(pieces)]
