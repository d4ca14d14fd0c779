"""Rows whose prompt has no one right reply: pairs, which have two endings, and prompts, which have none.

An example holds `chats`, the prompt and then each whole conversation; or, with no template, the same as `texts`.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column, loosely
from rawloop.data.fields import Fields, fields_of
from rawloop.data.long_texts import plain_tokens
from rawloop.data.prepare import as_list, as_text, drop_rows, hold_out, spread_numbers, token_rows
from rawloop.data.records import Source, is_filled
from rawloop.errors import UsageError
from rawloop.models.forward import LAYER_STACKS
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.text.chat import forms
from rawloop.text.chat.control import control_strings
from rawloop.text.chat.encoding import stop_strings, without_own_stop
from rawloop.text.chat.flags import stops_of
from rawloop.text.chat.messages import Extras, Messages, as_messages

CHAT = "whole chat"  # the column of a conversation that stands beside a prompt


def fields_for(source: Source, given: str | None, answers: Sequence[Column] = ()) -> Fields:
    return fields_of(source, answers or [Column("prompt_column", given, (*forms.PROMPT_NAMES, *forms.CHAT_NAMES))])


def form_and_columns(
    source: Source, given: str | None, answers: Sequence[Column]
) -> tuple[forms.Form, dict[str, Column]]:
    """Return how a file's rows are read, and the columns of all but their answers. `given` is `--prompt_column`."""
    fields = fields_for(source, given, answers)

    def name_of(column: Column) -> str:
        at = column.find(fields.names, source.path)
        return "" if at is None else loosely(fields.names[at])

    taken = [*map(name_of, answers)]
    chat = None if given else forms.chat_field(fields, but=[*taken, *forms.PROMPT_NAMES])
    usual = tuple(name for name in forms.PROMPT_NAMES if name not in taken and (name in fields.filled or not chat))
    prompt = Column("prompt_column", given, (*usual, *filter(None, [chat])), optional=bool(answers) and not given)
    name, columns = name_of(prompt), {"prompt": prompt}
    if chat in forms.CHAT_NAMES and name != chat:
        columns[CHAT] = Column("", usual=(str(chat),), optional=True)
        taken.append(str(chat))
    advice = "" if given else f"give --prompt_column {name or 'NAME'} to say which field is the whole prompt"
    form = forms.form_of(fields, name, taken, advice=advice)
    return form, form.columns() | columns


def prompt_of(form: forms.Form, record: dict[str, Any], where: str) -> Any:
    """A conversation that stands for the prompt does so without its last reply."""
    prompt = record["prompt"]
    if form.prompt not in forms.PROMPT_NAMES and isinstance(prompt, list):
        return forms.without_last_reply(prompt)
    if form.prompt in forms.CHAT_NAMES:
        return forms.without_last_reply(as_list(prompt, form.prompt, where))
    if not is_filled(record.get(CHAT)):
        return prompt
    chat = forms.without_last_reply(as_list(record[CHAT], "conversation", where))
    own, other = (as_messages(turns, where) for turns in (forms.as_turns(prompt, "user", where), chat))
    if forms.is_within(own, other):
        return chat
    if not forms.is_within(other, own):
        raise UsageError(
            f"{where}: the {form.prompt} differs from the row's messages. Choose one with --prompt_column."
        )
    return prompt


def chat_row(chats: list[Messages], extras: Extras, where: str) -> dict[str, Any]:
    return _row({"chats": chats, "tools": None} | extras, where)


def text_row(texts: list[str], where: str) -> dict[str, Any]:
    return _row({"texts": texts}, where)


def _row(example: dict[str, Any], where: str) -> dict[str, Any]:
    return {"example": as_text(json.dumps(example, ensure_ascii=False), "row", where), "is_chat": "chats" in example}


def chats_in(example: str) -> tuple[list[Messages], Extras]:
    extras = json.loads(example)
    return extras.pop("chats"), extras


def texts_in(examples: Rows) -> Iterator[str]:
    """Yield texts to fit a new tokenizer to."""
    for row in spread_numbers(examples, 100_000):
        example = json.loads(examples["example"][row])
        yield from example.get("texts") or (str(turn["content"]) for chat in example["chats"] for turn in chat)


def text_tokens(
    examples: Sequence[str], counts: Counter[str], tokenizer: Any, *, control: str, stops: list[int]
) -> list[list[list[int]]]:
    """Return, for each example, the tokens of the prompt, and then of each whole text with one stop token."""
    strings, eos = control_strings(tokenizer), [tokenizer.eos_token_id]
    bos = [tokenizer.bos_token_id] * (tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])
    closing = stop_strings(tokenizer, eos + stops)
    spelt = () if control == "text" else tuple(closing.values())
    groups = [json.loads(example)["texts"] for example in examples]
    groups = [[prompt, *(without_own_stop(text, spelt) for text in wholes)] for prompt, *wholes in groups]
    pieces, rows = iter(plain_tokens(tokenizer, [text for texts in groups for text in texts])), []
    for texts in groups:
        tokens = [next(pieces) for _ in texts]
        if (reader := strings.choose(texts, counts, as_text=control == "text")) is not tokenizer:
            tokens = plain_tokens(reader, texts)
        prompt, *wholes = (bos * (some[:1] != bos) + some for some in tokens)
        rows.append(
            [prompt, *(some + eos * (some[-1:] != eos and not (some and some[-1] in closing)) for some in wholes)]
        )
    return rows


def with_tokens(
    splits: Sequence[Rows | None],
    encode: Callable[..., Columns],
    tokenizer: Any,
    config: Any,
    *,
    dropped: str,
    eval_fraction: float | None,
    **options: Any,
) -> tuple[Any, Any]:
    """Return the training and evaluation rows. `encode` gives no `input_ids` for a row that is to be `dropped`."""
    if tokenizer.eos_token_id is None or config.model_type in LAYER_STACKS:
        raise UsageError(f"--model_name_or_path must be a causal language model, but is a {config.model_type}.")

    def tokenize(examples: Rows) -> Rows:
        rows = token_rows(examples, encode, tokenizer, stops=stops_of(config), **options)
        ask_for_vocabulary(config, tokenizer, int(rows["input_ids"].values.max(initial=0)))
        return drop_rows(rows, rows["input_ids"].lengths() == 0, dropped)

    train, valid = (rows and tokenize(rows) for rows in splits)
    return hold_out(train, eval_fraction) if train and valid is None else (train, valid)
