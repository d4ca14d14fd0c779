"""Pairs of a chosen and a rejected answer: their rows, their batches, and the reference's log-probabilities."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from rawloop.batches import step_rows
from rawloop.checkpoint.loading import read_state
from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.prepare import as_text, converted_rows, spread
from rawloop.data.records import Source
from rawloop.errors import UsageError, say
from rawloop.models.loading import load_named
from rawloop.models.resizing import vocabulary_of
from rawloop.packing import Packed, pack_continuations
from rawloop.run.plan import Plan
from rawloop.run.settings import flag
from rawloop.samples import reviews
from rawloop.text import prompts
from rawloop.text.control import shared_start
from rawloop.text.labelling import name_classes

SIDES = ("chosen", "rejected")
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
    columns = {side: Column(f"{side}_column", getattr(args, f"{side}_column"), (side,)) for side in SIDES}
    columns["prompt"] = Column(
        "prompt_column", args.prompt_column, prompts.PROMPT_NAMES, optional=not args.prompt_column
    )

    def read(source: Source) -> Rows:
        def convert(record: dict[str, Any], where: str) -> dict[str, Any] | str:
            is_chat = prompts.is_chat(args, record, *(record[name] for name in columns))
            example = (_chat_pair if is_chat else _text_pair)(record, where)
            return example if isinstance(example, str) else prompts.as_row(example, where)

        return converted_rows(source, columns | prompts.CONTEXT, convert, ["pairs", args.apply_chat_template])

    return prompts.load_examples(args, read, reviews.preferences, _encode)


def _text_pair(record: dict[str, Any], where: str) -> dict[str, Any] | str:
    prompt, chosen, rejected = (as_text(record[name], name, where, strip=False) for name in ("prompt", *SIDES))
    if not (chosen.strip() and rejected.strip()):
        return "dropped for an empty answer"
    if chosen == rejected:
        return "dropped for identical answers"
    return {"texts": [prompt or chosen[: shared_start(chosen, rejected)], prompt + chosen, prompt + rejected]}


def _chat_pair(record: dict[str, Any], where: str) -> dict[str, Any] | str:
    prompt = prompts.as_turns(record["prompt"], "user", where)
    answers = [prompts.as_turns(record[side], "assistant", where) for side in SIDES]
    if not all(answers):
        return "dropped for an empty answer"
    # Answers that do not begin with a reply are whole conversations, and a prompt beside them only repeats their start.
    are_whole = prompts.chat_example(answers, {}, where)["chats"][0][0]["role"] != "assistant"
    example = prompts.chat_example([answer if are_whole else prompt + answer for answer in answers], record, where)
    chosen, rejected = example["chats"]
    if chosen == rejected:
        return "dropped for identical answers"
    shared = shared_start(chosen, rejected)
    if any(
        len(chat) == shared or not (chat[-1]["content"].strip() or "tool_calls" in chat[-1])
        for chat in example["chats"]
    ):
        return "dropped for an empty answer"
    if not shared or any(chat[at]["role"] != "assistant" for chat in (chosen, rejected) for at in (shared, -1)):
        raise UsageError(f"{where}: chosen and rejected must follow the same prompt, and begin and end with a reply.")
    return example | {"chats": [chosen[:shared], chosen, rejected]}


def _encode(batch: Columns, counts: Counter[str], tokenizer: Any, *, max_length: int, **reading: Any) -> Columns:
    encoder, rows = prompts.Encoder(tokenizer, counts, **reading), []
    for example in batch["example"]:
        prompt, *wholes = encoder(json.loads(example))
        # Where a token spans the end of the prompt, it belongs to the answers.
        shared = min(min(shared_start(prompt, whole), len(whole) - 1) for whole in wholes)
        answers = [whole[shared:] for whole in wholes]
        counts[f"cut to {max_length} tokens"] += max(map(len, wholes)) > max_length
        # The prompt gives way first, down to a quarter of the row, so that the answers keep what sets them apart.
        prompt = encoder.shorten(prompt[:shared], max(max_length - max(map(len, answers)), max_length // 4))
        chosen, rejected = (answer[: max_length - len(prompt)] for answer in answers)
        rows.append([prompt, chosen, rejected] if chosen != rejected else [[], [], []])
    return {"input_ids": [[*a, *b, *c] for a, b, c in rows], "parts": [[*map(len, row)] for row in rows]}


def _split(tokens: np.ndarray, parts: np.ndarray) -> list[np.ndarray]:
    return np.split(tokens, np.cumsum(parts)[:2])


def pack_pairs(data: Rows, rows: Sequence[int], *, one_target: bool = False) -> Packed:
    """Return each pair with its prompt once. The chosen and the rejected answer each count as a row, in that order.

    The targets are the answers' tokens or, with `one_target`, one at the very end of each, where a score is read.
    """
    pairs = [_split(data["input_ids"][row], data["parts"][row]) for row in rows]
    answers = [[np.append(answer, 0) if one_target else answer for answer in pair[1:]] for pair in pairs]
    batch = pack_continuations([pair[0] for pair in pairs], answers, rows)
    if not one_target:
        return batch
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
    saved = read_state(plan.checkpoint, "reference") if plan.checkpoint and plan.total else None
    tables = saved or {name: torch.full((len(rows), 2), torch.nan) for name, rows in splits.items()}
    missing = {name: table.isnan().any(1).nonzero().flatten().tolist() for name, table in tables.items()}
    if train and plan.total * plan.batch_size < len(train):
        steps = (step_rows(step, size=len(train), batch_size=plan.batch_size, seed=seed) for step in range(plan.total))
        missing["train"] = sorted({row for rows in steps for row in rows} & set(missing["train"]))
    return tables, {name: rows for name, rows in missing.items() if rows}


def score(results: list[list[float]]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and predictions, given each pair's loss and margin. A tie counts as wrong."""
    predictions = [{"row": row, "loss": loss, "margin": margin} for row, (loss, margin) in enumerate(results)]
    losses, margins = np.array(results).T
    metrics = {"eval_loss": losses.mean(), "eval_accuracy": (margins > 0).mean(), "eval_margin": margins.mean()}
    return {name: float(value) for name, value in metrics.items()}, predictions


def preview(data: Rows, tokenizer: Any) -> None:
    """Print a few rows as the model will see them."""
    shown = spread(data, 3)
    for tokens, parts in zip(shown["input_ids"], shown["parts"], strict=True):
        prompt, *answers = _split(tokens, parts)
        say(f"\n{len(prompt)} tokens of prompt:\n{tokenizer.decode(prompt.tolist())}")
        for side, answer in zip(SIDES, answers, strict=True):
            say(f"{len(answer)} {side}: [[{tokenizer.decode(answer.tolist())}]]")
    say(f"\n{data.summary()}")
