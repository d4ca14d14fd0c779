"""Pairs of a chosen and a rejected answer: their rows, their batches, and the reference's log-probabilities."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from rawloop.checkpoint.adapters import stock_model
from rawloop.checkpoint.loading import read_state
from rawloop.data.cache import BRANCHES, Rows
from rawloop.data.columns import Column
from rawloop.data.fields import Fields
from rawloop.data.prepare import as_text, converted_rows
from rawloop.data.records import Source
from rawloop.errors import UsageError
from rawloop.models.forward import shares_starts
from rawloop.models.loading import load_named
from rawloop.models.resizing import vocabulary_of
from rawloop.packing import Packed, pack_continuations
from rawloop.run.datasets import Dataset, datasets_of, each, mix_splits
from rawloop.run.identity import has_other_rows
from rawloop.run.plan import Plan
from rawloop.run.settings import flag
from rawloop.run.tokenizer import config_and_tokenizer
from rawloop.samples import reviews
from rawloop.text import prompts
from rawloop.text.chat import forms
from rawloop.text.chat.example import Example, as_row, from_texts
from rawloop.text.chat.messages import role_of
from rawloop.text.chat.pairs import SIDES, answers_in, prompt_in
from rawloop.text.chat.recognition import Form
from rawloop.text.labelled_rows import name_classes
from rawloop.text.preview import preview as preview
from rawloop.text.tokenizing import Split, tokenize_both, training_texts
from rawloop.trees import shared_start

SHORTEST_REPEATED = 5  # characters; two answers may well begin with a shorter prompt by chance
NO_PROMPT = "dropped for an empty prompt"
METRICS = ["eval_loss", "eval_accuracy", "eval_margin"]  # the metrics that `score` gives


@dataclass
class PreferenceFlags(prompts.PromptFlags):
    """The flags for pairs of a chosen and a rejected answer."""

    chosen_column: str | None = flag(None, "The better answer. By default chosen.")
    rejected_column: str | None = flag(None, "The worse answer. By default rejected.")
    per_device_eval_batch_size: int = flag(8, "Pairs in one evaluation batch.", low=1)


def load_data(args: PreferenceFlags) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer and the model's config.

    A row's `input_ids` are its prompt and both answers end to end, and `parts` has the lengths of those three.
    """
    datasets = datasets_of(
        args, (*prompts.DATASET_FLAGS, "chosen_column", "rejected_column"), sample=reviews.preferences
    )
    splits = each(_read_pairs, datasets)
    config, tokenizer = config_and_tokenizer(args, training_texts(splits), decoder=True)
    encoding = prompts.prompt_encoding(args, splits, tokenizer, config)
    tokens = each(partial(tokenize_both, tokenizer, config, encoding), splits)
    return *mix_splits(args, datasets, tokens), tokenizer, config


def _read_pairs(dataset: Dataset) -> list[Split | None]:
    flags: PreferenceFlags = dataset.flags
    sides = {
        "chosen": Column("chosen_column", flags.chosen_column, ("chosen",)),
        "rejected": Column("rejected_column", flags.rejected_column, ("rejected",)),
    }

    def read(source: Source, fields: Fields, form: Form, columns: dict[str, Column], is_chat: bool) -> Rows:
        pair = _chat_pair if is_chat else partial(_text_pair, breaks=flags.apply_chat_template is None)
        convert = partial(pair, form, has_prompts=bool(flags.prompt_column) or form.prompt in fields.filled)
        key = ["pairs", asdict(form), is_chat, flags.apply_chat_template]
        return converted_rows(source, sides | columns, convert, key)

    return prompts.read_splits(dataset, [*sides.values()], read)


def _text_pair(
    form: Form, record: dict[str, Any], where: str, *, has_prompts: bool, breaks: bool
) -> dict[str, Any] | str:
    chosen, rejected = (as_text(record[side], side, where, strip=False) for side in SIDES)
    if not (chosen.strip() and rejected.strip()):
        return "dropped for an empty answer"
    if chosen == rejected:
        return "dropped for identical answers"
    common = chosen[: shared_start(chosen, rejected)]
    prompt = forms.bare_prompt(form, record["prompt"], record, where, known=common)
    if has_prompts and not prompt.strip():
        return NO_PROMPT
    repeats_prompt = len(prompt.strip()) >= SHORTEST_REPEATED and prompt.strip() in common
    if not prompt or repeats_prompt:  # the answers are whole texts
        return as_row(from_texts(prompt if prompt and common.startswith(prompt) else common, chosen, rejected), where)
    # An instruction is not the start of a sentence, so a line break follows it if nothing else does.
    if breaks and form.is_instruction and not (prompt[-1].isspace() or chosen[0].isspace()):
        prompt += "\n"
    return as_row(from_texts(prompt, prompt + chosen, prompt + rejected), where)


def _chat_pair(form: Form, record: dict[str, Any], where: str, *, has_prompts: bool) -> dict[str, Any] | str:
    answers = [forms.as_turns(record[side], "assistant", where) for side in SIDES]
    if not all(answers):
        return "dropped for an empty answer"
    prompt = forms.prompt_of(form, record, where)
    chats, extras = forms.conversations(form, prompt, answers, record, where)
    chosen, rejected = chats
    if chosen == rejected:
        return "dropped for identical answers"
    shared = shared_start(chosen, rejected)
    if any(len(chat) == shared or not (chat[-1]["content"].strip() or "tool_calls" in chat[-1]) for chat in chats):
        return "dropped for an empty answer"
    # Answers may begin with the same reply, and part only at the result or the question that follows it.
    if role_of(answers[0][0]) == "assistant":
        while shared and any(chat[shared]["role"] != "assistant" for chat in chats):
            shared -= 1
    # Whole conversations bring their own question. A system turn or a history does not make up for a missing one.
    asked = chosen[shared - 1] if shared else {}
    has_question = asked.get("role") == "tool" or (asked.get("role") == "user" and asked["content"].strip())
    if has_prompts and not has_question and not forms.as_turns(prompt, "user", where):
        return NO_PROMPT
    if not shared or any(chat[at]["role"] != "assistant" for chat in chats for at in (shared, -1)):
        raise UsageError(f"{where}: chosen and rejected must follow the same prompt, and begin and end with a reply.")
    return as_row(Example(chosen[:shared], chats, is_chat=True, extras=extras), where)


def pair_sizes(data: Rows, model: Any) -> np.ndarray:
    """Return the most tokens that each pair can take in a forward of this model, for cutting a step.

    Unless the model computes the prompt once, each answer and each branch is a row of its own, padded to the longest.
    """
    if shares_starts(stock_model(model)):
        return data["input_ids"].lengths()
    prompt, chosen, rejected = np.fromiter(data["parts"], np.dtype((np.int64, 3)), len(data)).T
    return (2 + data[BRANCHES].lengths().max() // 2) * (prompt + np.maximum(chosen, rejected))


def pack_pairs(data: Rows, rows: Sequence[int], *, one_target: bool = False) -> Packed:
    """Return each pair with its prompt once. The chosen and the rejected answer each count as a row, in that order.

    The targets are the replies' tokens or, with `one_target`, one at the very end of each text, where a score is read.
    """
    if one_target:
        return _pack_for_scores(data, rows)
    pairs = [answers_in(data, row) for row in rows]
    answers, scored, forks = ([[answer[part] for answer in pair] for pair in pairs] for part in range(3))
    starts = [prompt_in(data, row) for row in rows]
    return pack_continuations(starts, answers, rows, scored=scored, forks=forks)


def _pack_for_scores(data: Rows, rows: Sequence[int]) -> Packed:
    """A reward model is used on a conversation that is rendered once, so that is what it is trained on."""
    pairs = []
    for row in rows:
        if len(parts := data["rendered_parts"][row]):
            pairs.append(np.split(data["rendered_ids"][row], np.cumsum(parts)[:2]))
        else:
            pairs.append(np.split(data["input_ids"][row], np.cumsum(data["parts"][row])[:2]))
    # One more token after each answer makes its last token predict a target, and only those targets are kept.
    answers = [[np.append(answer, 0) for answer in pair[1:]] for pair in pairs]
    batch = pack_continuations([pair[0] for pair in pairs], answers, rows)
    last = torch.from_numpy(np.cumsum([len(answer) for pair in answers for answer in pair], dtype=int) - 1)
    return replace(
        batch, **{name: getattr(batch, name)[last] for name in ("targets", "target_positions", "target_rows")}
    )


def as_reward_model(config: Any, tokenizer: Any) -> None:
    """Give the config one score as its output."""
    name_classes(config, tokenizer, ["LABEL_0"])


def reference_config(name: str, tokenizer: Any, config: Any) -> Any:
    """Return the config of another model to serve as the reference, which must read the same tokens."""
    if load_named(AutoTokenizer, name, "ref_model_name_or_path").get_vocab() != tokenizer.get_vocab():
        raise UsageError(
            "--ref_model_name_or_path: its vocabulary is not the model's, so it cannot score the same tokens."
        )
    other = load_named(AutoConfig, name, "ref_model_name_or_path")
    if vocabulary_of(other) < len(tokenizer) <= vocabulary_of(config):
        other.get_text_config().vocab_size = len(tokenizer)
    return other


def kept_reference(
    plan: Plan, train: Rows | None, valid: Rows | None, seed: int
) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """Return the `[pairs, 2]` table of reference log-probabilities for "train" and "valid", and the rows still to fill.

    Checkpoints keep the tables, so each pair is computed once. Pairs that no step will reach are left out.
    """
    splits = {name: rows for name, rows in (("train", train), ("valid", valid)) if rows}
    is_kept = plan.checkpoint and plan.total and not has_other_rows(plan.checkpoint, plan.settings)
    saved = read_state(plan.checkpoint, "reference") if plan.checkpoint and is_kept else None
    tables = saved or {name: torch.full((len(rows), 2), torch.nan) for name, rows in splits.items()}
    missing = {name: table.isnan().any(1).nonzero().flatten().tolist() for name, table in tables.items()}
    if train and missing["train"] and (plan.weights or plan.total * plan.batch_size < len(train)):
        steps = map(replace(plan, seed=seed).rows_at, range(plan.total))
        missing["train"] = sorted({row for rows in steps for row in rows} & set(missing["train"]))
    return tables, {name: rows for name, rows in missing.items() if rows}


def score(results: list[list[float]]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and predictions, given each pair's loss and margin. A tie counts as wrong."""
    predictions = [{"row": row, "loss": loss, "margin": margin} for row, (loss, margin) in enumerate(results)]
    losses, margins = np.array(results).T
    metrics = {"eval_loss": losses.mean(), "eval_accuracy": (margins > 0).mean(), "eval_margin": margins.mean()}
    return {name: float(value) for name, value in metrics.items()}, predictions
