"""Prompts that have no answer to train on, as GRPO samples from them."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from rawloop.data.cache import WHERE, Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.long_texts import plain_tokens
from rawloop.data.mixing import for_each_source
from rawloop.data.prepare import converted_rows, spread
from rawloop.data.records import Source, source_names
from rawloop.errors import UsageError, say
from rawloop.models.scratch import scratch_config
from rawloop.run.flags import TrainingFlags
from rawloop.run.mixing import datasets_of, each
from rawloop.run.models import length_limit
from rawloop.run.settings import flag
from rawloop.run.tokenizer import scratch_shape
from rawloop.samples import digits
from rawloop.text import open_data
from rawloop.text.chat import forms, open_rows
from rawloop.text.chat.control import BREAK
from rawloop.text.chat.encoding import stored
from rawloop.text.chat.fitting import both_ends, fit_messages, fit_tokens
from rawloop.text.chat.flags import TemplateFlags
from rawloop.text.chat.render import as_meant, render_prompt
from rawloop.text.chat.template import ChatTemplate
from rawloop.text.lm_data import DEFAULT_MAX_LENGTH
from rawloop.text.rewards import Reward, with_answers
from rawloop.text.rewards import fields as fields
from rawloop.text.rewards import score as score
from rawloop.text.rewards import scored as scored
from rawloop.text.rewards import shown as shown
from rawloop.text.rewards import totals as totals
from rawloop.text.tools import call_reader


@dataclass
class PromptFlags(TemplateFlags, TrainingFlags):
    """The flags for prompts that have no answer to train on."""

    prompt_column: str | None = flag(None, f"By default the first of {', '.join(forms.PROMPT_NAMES)} and messages.")
    disable_dropout: bool = flag(True, "Dropout would make the same weights give other probabilities.", fixed=True)

    def makes_chats(self, found: Sequence[forms.Form]) -> bool:
        """Whether rows of these forms go through the chat template. Training and evaluation must agree."""
        is_instruction = any(form.is_instruction for form in found)
        return any(form.needs_template for form in found) or self.templates_plain_text(is_instruction=is_instruction)

    def encoding_options(self, tokenizer: Any, config: Any, *, is_chat: bool) -> dict[str, Any]:
        """Set the template, and return the arguments of `with_tokens` that the flags settle."""
        self.set_template(tokenizer, config, has_chats=is_chat, has_prompts=not is_chat)
        return {
            "template": str(tokenizer.chat_template) if is_chat else None,
            "date": self.chat_date,
            "control": self.control_strings,
            "max_length": length_limit(self, config, DEFAULT_MAX_LENGTH),
            "eval_fraction": self.eval_fraction,
        }


def load_data(
    args: PromptFlags,
    *,
    max_new_tokens: int,
    tools: list[dict[str, Any]] | None = None,
    sample: Callable[[], list[Any]] = digits.questions,
    tokenizer: Any = None,
    reward: Reward | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation prompts (either may be None), the tokenizer and the model's config.

    Their tokens are `input_ids`. A prompt is shortened so that it fits in `max_length` together with `max_new_tokens`.
    Given the schemas of `tools`, even none, every chat shows those, and the column `chat` keeps it for later turns.
    A `tokenizer` is for a new model, in place of the one that would be fitted to the data.
    Given the `reward`, a few rows in which it finds no answer are dropped, and a file with more is refused.
    """
    datasets = datasets_of(args, open_data.OWN_FLAGS, sample=sample)

    def read(*form: Any, is_chat: bool) -> Rows:
        rows = _read(*form, is_chat=is_chat)
        return with_answers(rows, reward, refuse=not args.preview) if reward else rows

    splits = each(lambda dataset: open_data.read_splits(dataset, [], read), datasets)
    if tokenizer is None:
        tokenizer, config, options = open_data.tokenizer_for(args, splits)
    else:
        config = scratch_config(tokenizer, decoder=True, **scratch_shape(args))
        options = args.encoding_options(tokenizer, config, is_chat=tools is not None)
    max_length = options.pop("max_length")
    if (room := max_length - max_new_tokens) < 1:
        raise UsageError(
            f"--max_new_tokens is {max_new_tokens}, which leaves a prompt no room in {max_length} tokens: see "
            "--max_length."
        )
    if tools:
        call_reader(ChatTemplate(tokenizer), tools)  # it refuses a template that does not suit
    dropped = f"dropped because their frame and question do not fit in {room} tokens"
    options |= {"dropped": dropped, "room": room, "tools": tools}
    train, valid = open_data.with_tokens(args, datasets, splits, _encode, tokenizer, config, **options)
    return train, valid, tokenizer, config


def _read(source: Source, form: forms.Form, columns: dict[str, Column], *, is_chat: bool) -> Rows:
    names = [name for name in open_rows.fields_for(source, columns["prompt"].given).names if "." not in name]
    columns = {f".{name}": Column("", usual=(name,), optional=True) for name in names} | columns
    key = ["prompts", asdict(form), is_chat, source_names(source)]
    return converted_rows(source, columns, partial(_convert, form, names, is_chat), key)


def _convert(
    form: forms.Form, names: list[str], is_chat: bool, record: dict[str, Any], place: str
) -> dict[str, Any] | str:
    if is_chat:
        chats, extras = forms.conversations(form, open_rows.prompt_of(form, record, place), [None], record, place)
        if not any(turn["content"].strip() for turn in chats[0]):
            return "dropped for an empty prompt"
        if chats[0][-1]["role"] == "assistant":
            raise UsageError(f"{place}: the prompt ends with the assistant's turn, so there is nothing to reply to.")
        row = open_rows.chat_row(chats, extras, place)
    elif (text := forms.bare_prompt(form, record["prompt"], record, place)).strip():
        row = open_rows.text_row([text], place)
    else:
        return "dropped for an empty prompt"
    row["fields"] = json.dumps({name: record[f".{name}"] for name in names}, default=str)
    return row | {WHERE: place.encode(errors="replace").decode()}


def _encode(
    batch: Columns,
    counts: Counter[str],
    tokenizer: Any,
    *,
    template: str | None,
    date: str,
    room: int,
    control: str,
    stops: list[int],
    tools: list[dict[str, Any]] | None,
) -> Columns:
    def counted(shortened: list[int]) -> list[int]:
        counts[f"cut to {room} tokens"] += len(shortened) <= room
        return shortened if len(shortened) <= room else []

    if template:
        chat_template = ChatTemplate(tokenizer, date=date)
        chats = []
        for example in batch["example"]:
            turns, extras = open_rows.chats_in(example)
            if tools is not None and extras.get("tools"):
                raise UsageError("A row has tools, which nothing here could run. Remove that field, and see TOOLS.")
            extras |= {"tools": tools} if tools else {}
            (messages,), extras = as_meant(turns, extras, chat_template, control, counts)
            chats.append(([turn | {"content": both_ends(turn["content"], room)} for turn in messages], extras))
        texts = [render_prompt(messages, chat_template, extras, counts) for messages, extras in chats]
        together = zip(texts, plain_tokens(tokenizer, texts), strict=True)  # much quicker than one at a time
        tokens = [chat_template.control.tokens(text) if BREAK in text else some for text, some in together]
        for at, (messages, extras) in enumerate(chats):
            if len(tokens[at]) > room:
                chats[at] = fit_messages(messages, extras, chat_template, room), extras
                tokens[at] = counted(chat_template.control.tokens(chat_template.render(*chats[at], ask=True)))
        kept = {} if tools is None else {"chat": [json.dumps(stored(*chat), ensure_ascii=False) for chat in chats]}
        return {"input_ids": tokens, **kept}
    frame = set(tokenizer.added_tokens_decoder)
    prompts = [
        row[0] for row in open_rows.text_tokens(batch["example"], counts, tokenizer, control=control, stops=stops)
    ]
    return {"input_ids": [one if len(one) <= room else counted(fit_tokens(one, frame, room)) for one in prompts]}


@for_each_source
def preview(data: Rows, tokenizer: Any) -> None:
    """Print a few prompts as the model will see them."""
    some = spread(data, 5)
    for tokens, row in zip(some["input_ids"], some["fields"], strict=True):
        say(f"\n{len(tokens)} tokens:\n{tokenizer.decode(tokens.tolist())}")
        say(f"The reward function gets the fields {', '.join(json.loads(row))}.")
    say(f"\n{data.summary()}")
