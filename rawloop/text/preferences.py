"""Pairs of a chosen and a rejected answer: their rows, their batches, and the reference's log-probabilities."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from rawloop.checkpoint.adapters import stock_model
from rawloop.checkpoint.loading import read_state
from rawloop.data.cache import BRANCHES, Rows
from rawloop.data.columns import Column
from rawloop.data.mixing import for_each_source
from rawloop.data.prepare import as_text, converted_rows, spread_numbers
from rawloop.data.records import Source
from rawloop.errors import UsageError, say
from rawloop.models.forward import shares_starts
from rawloop.models.loading import load_named
from rawloop.models.resizing import vocabulary_of
from rawloop.packing import Packed, pack_continuations
from rawloop.run.identity import has_other_rows
from rawloop.run.mixing import Dataset, datasets_of, each
from rawloop.run.plan import Plan
from rawloop.run.settings import flag
from rawloop.samples import reviews
from rawloop.text import open_data, prompts
from rawloop.text.chat import forms, open_rows
from rawloop.text.chat.control import shared_start
from rawloop.text.chat.messages import role_of
from rawloop.text.chat.pairs import encode_pairs
from rawloop.text.labelling import name_classes
from rawloop.text.lm_data import marked

SIDES = ("chosen", "rejected")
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
    datasets = datasets_of(args, open_data.OWN_FLAGS, sample=reviews.preferences)
    splits = each(_read_pairs, datasets)
    tokenizer, config, options = open_data.tokenizer_for(args, splits)
    options["dropped"] = f"dropped because their answers do not differ within {options['max_length']} tokens"
    return *open_data.with_tokens(args, datasets, splits, encode_pairs, tokenizer, config, **options), tokenizer, config


def _read_pairs(dataset: Dataset) -> list[Rows | None]:
    sides = {side: Column(f"{side}_column", getattr(dataset.flags, f"{side}_column"), (side,)) for side in SIDES}
    templated = dataset.flags.apply_chat_template

    def read(source: Source, form: forms.Form, columns: dict[str, Column], *, is_chat: bool) -> Rows:
        # An instruction is not the start of a sentence, so a line break follows it if nothing else does.
        pair = _chat_pair if is_chat else partial(_text_pair, breaks=templated is None)
        given = dataset.flags.prompt_column
        has_prompts = bool(given) or form.prompt in open_rows.fields_for(source, given, [*sides.values()]).filled
        convert = partial(pair, form, has_prompts=has_prompts)
        return converted_rows(source, sides | columns, convert, ["pairs", asdict(form), is_chat, templated])

    return open_data.read_splits(dataset, [*sides.values()], read)


def _text_pair(
    form: forms.Form, record: dict[str, Any], where: str, *, has_prompts: bool, breaks: bool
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
    if not prompt or (len(prompt.strip()) >= SHORTEST_REPEATED and prompt.strip() in common):  # they are whole texts
        return open_rows.text_row([prompt if prompt and common.startswith(prompt) else common, chosen, rejected], where)
    if breaks and form.is_instruction and not (prompt[-1].isspace() or chosen[0].isspace()):
        prompt += "\n"
    return open_rows.text_row([prompt, prompt + chosen, prompt + rejected], where)


def _chat_pair(form: forms.Form, record: dict[str, Any], where: str, *, has_prompts: bool) -> dict[str, Any] | str:
    answers = [forms.as_turns(record[side], "assistant", where) for side in SIDES]
    if not all(answers):
        return "dropped for an empty answer"
    prompt = open_rows.prompt_of(form, record, where)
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
    # Whole conversations bring their own question. A system turn or a history cannot stand in for a missing one.
    asked = chosen[shared - 1] if shared else {}
    has_question = asked.get("role") == "tool" or (asked.get("role") == "user" and asked["content"].strip())
    if has_prompts and not has_question and not forms.as_turns(prompt, "user", where):
        return NO_PROMPT
    if not shared or any(chat[at]["role"] != "assistant" for chat in chats for at in (shared, -1)):
        raise UsageError(f"{where}: chosen and rejected must follow the same prompt, and begin and end with a reply.")
    return open_rows.chat_row([chosen[:shared], *chats], extras, where)


def _split(tokens: np.ndarray, parts: np.ndarray) -> list[np.ndarray]:
    return np.split(tokens, np.cumsum(parts)[:2])


def _answers(data: Rows, row: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return each answer's tokens, which of them are scored, and its branches."""
    tokens, edges = data["input_ids"][row], np.cumsum(data["parts"][row])
    scored, forks = np.ones(len(tokens), bool), data[BRANCHES][row].reshape(-1, 2)
    scored[data["unscored"][row]] = False
    return [
        (tokens[start:end], scored[start:end], forks[(start <= forks[:, 0]) & (forks[:, 0] < end)] - [start, 0])
        for start, end in pairwise(edges)
    ]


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
    pairs = [_answers(data, row) for row in rows]
    answers, scored, forks = ([[answer[part] for answer in pair] for pair in pairs] for part in range(3))
    starts = [data["input_ids"][row][: data["parts"][row][0]] for row in rows]
    return pack_continuations(starts, answers, rows, scored=scored, forks=forks)


def _pack_for_scores(data: Rows, rows: Sequence[int]) -> Packed:
    """A reward model is used on a conversation that is rendered once, so that is what it is trained on."""
    pairs = [
        _split(data["rendered_ids"][row], parts)
        if len(parts := data["rendered_parts"][row])
        else _split(data["input_ids"][row], data["parts"][row])
        for row in rows
    ]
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


@for_each_source
def preview(data: Rows, tokenizer: Any) -> None:
    """Print a few rows as the model will see them."""
    for row in spread_numbers(data, 3):
        prompt = data["input_ids"][row][: data["parts"][row][0]]
        say(f"\n{len(prompt)} tokens of prompt:\n{tokenizer.decode(prompt.tolist())}")
        for side, (tokens, scored, forks) in zip(SIDES, _answers(data, row), strict=True):
            say(f"{scored.sum()} {side}: {marked(tokens, scored, forks, tokenizer)}")
    say(f"\n{data.summary()}")
