"""Rows that begin with a prompt, as text or as messages: what preference tuning and GRPO share."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.fields import fields_of
from rawloop.data.prepare import as_text, converted_rows, drop_rows, hold_out, spread, spread_numbers, token_rows
from rawloop.data.records import Source, is_filled
from rawloop.errors import UsageError, say
from rawloop.models.forward import LAYER_STACKS
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.run.flags import TrainingFlags, data_sources, refuse_unused
from rawloop.run.models import length_limit
from rawloop.run.settings import flag
from rawloop.samples import digits
from rawloop.text.control import AS_TEXT, AS_TOKENS, control_strings
from rawloop.text.lm_data import DEFAULT_MAX_LENGTH, TemplateFlags, set_chat_template
from rawloop.text.lm_layouts import with_system_and_tools
from rawloop.text.long_texts import plain_tokens
from rawloop.text.rewards import fields as fields
from rawloop.text.rewards import score as score
from rawloop.text.rewards import scored as scored
from rawloop.text.rewards import shown as shown
from rawloop.text.rewards import totals as totals
from rawloop.text.scratch_text import config_and_tokenizer
from rawloop.text.template import ChatTemplate

PROMPT_NAMES = ("prompt", "question", "problem", "instruction")
CONTEXT = {name: Column("", usual=(name,), optional=True) for name in ("system", "tools")}


@dataclass
class PromptFlags(TemplateFlags, TrainingFlags):
    """The flags for prompts that have no answer to train on."""

    prompt_column: str | None = flag(None, f"By default the first of {', '.join(PROMPT_NAMES)}.")
    apply_chat_template: bool = flag(False, "Send a prompt that is plain text as a user's turn.", fixed=True)
    disable_dropout: bool = flag(True, "Dropout would make the same weights give other probabilities.", fixed=True)


class Encoder:
    """Turns examples into tokens. An example has `texts` that begin alike, or conversations (`chats`) that do."""

    def __init__(self, tokenizer: Any, counts: Counter[str], *, control: str, date: str, template: str | None) -> None:
        self.tokenizer, self.counts, self.control = tokenizer, counts, control
        self.template = ChatTemplate(tokenizer, date=date) if template else None
        self.bos = [tokenizer.bos_token_id] * (tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])

    def __call__(self, example: dict[str, Any]) -> list[list[int]]:
        """Return the tokens of the prompt, and then of each whole text or conversation, with its end."""
        strings = control_strings(self.tokenizer)
        if "texts" in example:
            reader = strings.choose(example["texts"], self.counts, as_text=self.control == "text")
            rows = (self.bos * (row[:1] != self.bos) + row for row in plain_tokens(reader, example["texts"]))
            eos = [self.tokenizer.eos_token_id]
            return [next(rows), *(row + eos * (row[-1:] != eos) for row in rows)]
        assert self.template is not None
        if (protected := strings.protect(example)) != example:
            self.counts[AS_TOKENS if self.control == "tokens" else AS_TEXT] += 1
        example = example if self.control == "tokens" else protected
        texts = (self.template.render(chat, example["tools"], ask=not at) for at, chat in enumerate(example["chats"]))
        return [strings.encode(text)[0] for text in texts]

    def shorten(self, prompt: list[int], room: int) -> list[int]:
        """A prompt loses its start, because what matters most is what the answer follows. It cannot be empty."""
        if len(prompt) <= room:
            return prompt or [self.tokenizer.bos_token_id or self.tokenizer.eos_token_id]
        start = self.bos[: room - 1] if prompt[:1] == self.bos else []
        return start + prompt[len(start) - room :]


def is_chat(args: PromptFlags, record: dict[str, Any], *values: Any) -> bool:
    has_context = any(is_filled(record.get(name)) for name in CONTEXT)
    return args.apply_chat_template or has_context or any(isinstance(value, list) for value in values)


def as_turns(value: Any, role: str, where: str) -> list[Any]:
    """Return a list of messages as it is, a text as one turn of this role, and nothing as no turns."""
    if isinstance(value, list):
        return value
    return [{"role": role, "content": text}] if (text := as_text(value, role, where)) else []


def chat_example(chats: list[list[Any]], record: dict[str, Any], where: str) -> dict[str, Any]:
    whole: list[Any] = [with_system_and_tools(chat, record, where) for chat in chats]
    tools = next((chat["tools"] for chat in whole if isinstance(chat, dict)), None)
    return {"chats": [chat["messages"] if isinstance(chat, dict) else chat for chat in whole], "tools": tools}


def as_row(example: dict[str, Any], where: str) -> dict[str, Any]:
    return {"example": as_text(json.dumps(example, ensure_ascii=False), "row", where), "is_chat": "chats" in example}


def load_examples(
    args: PromptFlags, read: Callable[[Source], Rows], sample: Callable[[], list[Any]], encode: Any, **options: Any
) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer and the model's config.

    `encode` is for `token_rows`. It gives an `input_ids` column, which is empty for a row that it drops.
    """
    splits = [read(source) if source else None for source in data_sources(args, sample=sample)]
    config, tokenizer = config_and_tokenizer(args, _texts(next(filter(None, splits))), decoder=True)
    if tokenizer.eos_token_id is None or config.model_type in LAYER_STACKS:
        raise UsageError(f"--model_name_or_path must be a causal language model, but is a {config.model_type}.")
    if has_chats := any(rows["is_chat"].scalars().any() for rows in splits if rows):
        set_chat_template(args, tokenizer, config)
    else:
        refuse_unused(args, "unless rows are chats", "chat_template", "chat_date")
        if tokenizer.chat_template:
            say("This model has a chat template, which is not applied to plain text. --apply_chat_template applies it.")
    options |= {"control": args.control_strings, "date": args.chat_date}
    options |= {"template": str(tokenizer.chat_template) if has_chats else None}
    options["max_length"] = length_limit(args, config, DEFAULT_MAX_LENGTH)

    def tokenize(examples: Rows) -> Rows:
        rows = token_rows(examples, encode, tokenizer, **options)
        ask_for_vocabulary(config, tokenizer, int(rows["input_ids"].values.max(initial=0)))
        return drop_rows(rows, rows["input_ids"].lengths() == 0, "dropped because their answers are the same once cut")

    train, valid = (rows and tokenize(rows) for rows in splits)
    if train and valid is None:
        train, valid = hold_out(train, args.eval_fraction)
    return train, valid, tokenizer, config


def _texts(examples: Rows) -> Iterator[str]:
    for row in spread_numbers(examples, 100_000):
        example = json.loads(examples["example"][row])
        yield from example.get("texts") or (str(turn["content"]) for chat in example["chats"] for turn in chat)


def load_data(args: PromptFlags, *, max_new_tokens: int) -> tuple[Any, Any, Any, Any]:
    """As `load_examples`, for prompts alone: their tokens are `input_ids`, and `fields` gives all of a row's fields.

    A prompt is cut so that it fits in `max_length` together with `max_new_tokens`.
    """

    def read(source: Source) -> Rows:
        names = [name for name in fields_of(source).names if "." not in name]
        columns = {f".{name}": Column("", usual=(name,), optional=True) for name in names} | CONTEXT
        columns["prompt"] = Column("prompt_column", args.prompt_column, PROMPT_NAMES)

        def convert(record: dict[str, Any], where: str) -> dict[str, Any] | str:
            prompt = record["prompt"]
            if not (turns := as_turns(prompt, "user", where)):
                return "dropped for an empty prompt"
            if is_chat(args, record, prompt):
                example = chat_example([turns], record, where)
                if example["chats"][0][-1]["role"] == "assistant":
                    raise UsageError(
                        f"{where}: the prompt ends with the assistant's turn, so there is nothing to reply to."
                    )
            else:
                example = {"texts": [as_text(prompt, "prompt", where, strip=False)]}
            return as_row(example, where) | {
                "fields": json.dumps({name: record[f".{name}"] for name in names}, default=str)
            }

        return converted_rows(source, columns, convert, ["prompts", args.apply_chat_template])

    return load_examples(args, read, digits.questions, _encode, reserved=max_new_tokens)


def _encode(
    batch: Columns, counts: Counter[str], tokenizer: Any, *, max_length: int, reserved: int, **reading: Any
) -> Columns:
    if (room := max_length - reserved) < 1:
        raise UsageError(
            f"--max_new_tokens is {reserved}, which leaves a prompt no room in {max_length} tokens: see --max_length."
        )
    encoder = Encoder(tokenizer, counts, **reading)
    prompts = [encoder(json.loads(example))[0] for example in batch["example"]]
    counts[f"cut to their last {room} tokens"] += sum(len(prompt) > room for prompt in prompts)
    return {"input_ids": [encoder.shorten(prompt, room) for prompt in prompts]}


def preview(data: Rows, tokenizer: Any) -> None:
    """Print a few prompts as the model will see them."""
    some = spread(data, 5)
    for tokens, row in zip(some["input_ids"], some["fields"], strict=True):
        say(f"\n{len(tokens)} tokens:\n{tokenizer.decode(tokens.tolist())}")
        say(f"The reward function gets the fields {', '.join(json.loads(row))}.")
    say(f"\n{data.summary()}")
