"""Prompts that have no answer to train on, as GRPO samples from them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from rawloop.data.cache import WHERE, Rows
from rawloop.data.columns import Column
from rawloop.data.fields import Fields, fields_of
from rawloop.data.prepare import converted_rows
from rawloop.data.records import Source, source_names
from rawloop.errors import UsageError
from rawloop.models.forward import LAYER_STACKS
from rawloop.models.scratch import scratch_config
from rawloop.run.datasets import Dataset, datasets_of, each, mix_splits
from rawloop.run.flags import TrainingFlags
from rawloop.run.models import length_limit
from rawloop.run.settings import flag
from rawloop.run.tokenizer import config_and_tokenizer, scratch_shape
from rawloop.samples import digits
from rawloop.text.chat import forms
from rawloop.text.chat.encoding import Encoding
from rawloop.text.chat.example import Example, as_row, from_texts
from rawloop.text.chat.flags import TemplateFlags, set_template, templates_plain_text
from rawloop.text.chat.recognition import CHAT_NAMES, PROMPT_NAMES, Form, prompt_form
from rawloop.text.chat.template import ChatTemplate
from rawloop.text.lm_data import DEFAULT_MAX_LENGTH
from rawloop.text.preview import preview as preview
from rawloop.text.rl.rewards import Reward, with_answers
from rawloop.text.rl.rewards import fields as fields
from rawloop.text.rl.rewards import score as score
from rawloop.text.rl.rewards import shown as shown
from rawloop.text.rl.rewards import totals as totals
from rawloop.text.rl.tools import call_reader
from rawloop.text.tokenizing import Split, Splits, encoding_for, layouts_in, tokenize_both, training_texts

DATASET_FLAGS = ("prompt_column", "apply_chat_template")  # those that each dataset of a mix has for itself


@dataclass
class PromptFlags(TemplateFlags, TrainingFlags):
    """The flags for prompts that have no answer to train on."""

    prompt_column: str | None = flag(None, f"By default the first of {', '.join(PROMPT_NAMES)} and messages.")
    disable_dropout: bool = flag(True, "Dropout would make the same weights give other probabilities.", fixed=True)


def load_data(
    args: PromptFlags,
    *,
    max_new_tokens: int,
    tools: list[dict[str, Any]] | None = None,
    sample: Callable[[], list[Any]] = digits.questions,
    tokenizer: Any = None,
    reward: Reward | None = None,
    read_calls: Callable[[str], Any] | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation prompts (either may be None), the tokenizer and the model's config.

    Their tokens are `input_ids`. A prompt is shortened so that it fits in `max_length` together with `max_new_tokens`.
    Given the schemas of `tools`, even none, every chat shows those, and the column `chat` keeps it for later turns.
    `read_calls` is the recipe's own reader of their calls.
    A `tokenizer` is for a new model, in place of the one that would be fitted to the data.
    Given the `reward`, a few rows in which it finds no answer are dropped, and a file with more is refused.
    """
    datasets = datasets_of(args, DATASET_FLAGS, sample=sample)

    def read(source: Source, found: Fields, form: Form, columns: dict[str, Column], is_chat: bool) -> Rows:
        names = [name for name in found.names if "." not in name]
        columns = {f".{name}": Column("", usual=(name,), optional=True) for name in names} | columns
        key = ["prompts", asdict(form), is_chat, source_names(source)]
        rows = converted_rows(source, columns, partial(_convert, form, names, is_chat), key)
        return with_answers(rows, reward, refuse=not args.preview) if reward else rows

    splits = each(lambda dataset: read_splits(dataset, [], read, as_chats=tools is not None), datasets)
    if tokenizer is None:
        config, tokenizer = config_and_tokenizer(args, training_texts(splits), decoder=True)
    else:
        config = scratch_config(tokenizer, decoder=True, **scratch_shape(args))
    encoding = prompt_encoding(args, splits, tokenizer, config)
    if (room := encoding.max_length - max_new_tokens) < 1:
        raise UsageError(
            f"--max_new_tokens is {max_new_tokens}, which leaves a prompt no room in {encoding.max_length} tokens: see "
            "--max_length."
        )
    if tools:
        call_reader(ChatTemplate(tokenizer), tools, read_calls)  # it refuses a template that does not suit
    tokens = each(partial(tokenize_both, tokenizer, config, replace(encoding, max_length=room, tools=tools)), splits)
    return *mix_splits(args, datasets, tokens), tokenizer, config


def read_splits(
    dataset: Dataset, answers: Sequence[Column], read: Callable[..., Rows], *, as_chats: bool = False
) -> list[Split | None]:
    """Call `read(source, fields, form, columns, is_chat)` on a dataset's two sources. Both are chats, or neither."""
    given, found = dataset.flags.prompt_column, {}
    in_header = answers or [Column("prompt_column", given, (*PROMPT_NAMES, *CHAT_NAMES))]
    for at, source in enumerate(dataset.sources):
        if source:
            its_fields = fields_of(source, in_header)
            found[at] = source, its_fields, *prompt_form(its_fields, source.path, given, answers)
    all_forms = [form for _, _, form, _ in found.values()]
    is_chat = (
        as_chats
        or any(form.needs_template for form in all_forms)
        or templates_plain_text(dataset.flags, is_instruction=any(form.is_instruction for form in all_forms))
    )
    layout = "messages" if is_chat else "text"
    return [(layout, read(*found[at], is_chat)) if at in found else None for at in range(2)]


def prompt_encoding(args: PromptFlags, splits: Splits, tokenizer: Any, config: Any) -> Encoding:
    """Set the chat template, and return how prompts are encoded, alone or in pairs."""
    has_chats = "messages" in layouts_in(splits)
    set_template(args, tokenizer, config, has_chats=has_chats, has_prompts=not has_chats)
    max_length = length_limit(args, config, DEFAULT_MAX_LENGTH)
    if tokenizer.eos_token_id is None or config.model_type in LAYER_STACKS:
        raise UsageError(f"--model_name_or_path must be a causal language model, but is a {config.model_type}.")
    return encoding_for(args, tokenizer, config, max_length=max_length, truncate="middle", date=args.chat_date)


def _convert(form: Form, names: list[str], is_chat: bool, record: dict[str, Any], where: str) -> dict[str, Any] | str:
    if is_chat:
        (turns,), extras = forms.conversations(form, forms.prompt_of(form, record, where), [None], record, where)
        example = Example(turns, [], is_chat, extras)
    else:
        example = from_texts(forms.bare_prompt(form, record["prompt"], record, where))
    if not any(text.strip() for text in example.texts()):
        return "dropped for an empty prompt"
    if example.prompt[-1]["role"] == "assistant":
        raise UsageError(f"{where}: the prompt ends with the assistant's turn, so there is nothing to reply to.")
    row = as_row(example, where)
    row["fields"] = json.dumps({name: record[f".{name}"] for name in names}, default=str)
    return row | {WHERE: where.encode(errors="replace").decode()}
