"""Call the user's reward function on sampled replies, and sum up what it gave."""

import json
import math
import traceback
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from rawloop.data.cache import WHERE, Rows
from rawloop.data.prepare import drop_rows
from rawloop.distributed import gather_in_order
from rawloop.errors import UsageError, say
from rawloop.text.chat.reasoning import read_reply, tags_of
from rawloop.text.rl.answers import NoAnswer, right_answer
from rawloop.text.rl.workers import call, users_frames

NO_GRADIENT = (  # why a run of GRPO may learn nothing, for `Log`
    "In every group all replies got the same reward, so none was better than another. Read samples.jsonl: the reward "
    "may not find the answer, --max_new_tokens may cut it off, or the task may be too hard or too easy for this model."
)
FIGURES = ("length", "cut")  # of every reply, besides those of the reward function
EPISODE_FIGURES = (*FIGURES, "turns", "cut_replies", "tool_calls", "tool_errors")
NOT_SHOWN = ("tokens", "logprobs", "tool_runs")
TAKEN = {*EPISODE_FIGURES, *NOT_SHOWN, "prompt", "text", "messages", "step", "loss", "targets", "rows", "batch"}
TAKEN |= {"micro_batches", "learning_rate", "grad_norm", "skipped", "per_token", "row", "where", "advantage"}
TAKEN |= {"kl", "entropy", "logprob_gap", "reward_std", "frac_reward_zero_std"}
MOST_TO_DROP = 0.1  # of a file's rows; with more, the file is probably misread
Reward = Callable[[Any, dict[str, Any]], Any]
Groups = list[list[dict[str, Any]]]


class RewardError(UsageError):
    """One of the user's functions failed. The message names the row and the reply, and has its own traceback."""


def fields(data: Rows, row: int) -> dict[str, Any]:
    """Return a row as it stands in the file."""
    return json.loads(data["fields"][row])


def try_reward(reward: Reward, *splits: Rows | None) -> list[str]:
    """Call the reward once, so that a mistake shows before the model loads. Return the evaluation's metrics.

    It also refuses any row in which the reward asks in vain for the `right_answer`.
    """
    present = [rows for rows in splits if rows]
    for rows in present:
        for row, fault in _unanswered(rows, reward):
            raise RewardError(f"{rows[WHERE][row]}: {fault}")
    figures = figures_of(reward, "", fields(present[0], 0), present[0][WHERE][0])
    return [f"eval_{name}" for name in (*figures, *FIGURES)]


def with_answers(rows: Rows, reward: Reward, *, refuse: bool) -> Rows:
    """Return a file's rows without those in which the reward asks in vain for the `right_answer`, if they are few."""
    if not (faults := dict(_unanswered(rows, reward))):
        return rows
    message = f"{len(faults):,} of {len(rows):,} rows have no answer. The first is {rows[WHERE][min(faults)]}: "
    message += faults[min(faults)]
    if len(faults) <= MOST_TO_DROP * len(rows):
        say(f"{message} These rows are dropped.")
        return drop_rows(rows, np.isin(np.arange(len(rows)), [*faults]), "dropped for having no answer")
    message += " Mend the rows, or edit `reward` in the recipe to suit your data."
    if refuse:
        raise UsageError(message)
    say(message)
    return rows


def _unanswered(rows: Rows, reward: Reward) -> Iterator[tuple[int, str]]:
    """Yield each row that has no answer although the reward asks for one, and why.

    A reward may be slow, so it is called only on rows without an answer, and no more if the first one suits it.
    """
    needs_answers = False
    for row in range(len(rows)):
        try:
            right_answer(fields(rows, row))
            continue
        except UsageError:
            pass
        try:
            call(reward, "", fields(rows, row))
        except NoAnswer as error:
            needs_answers = True
            yield row, str(error)
        except UsageError as error:
            raise RewardError(f"{rows[WHERE][row]}: {error}") from None
        except (Exception, SystemExit):
            pass  # `figures_of` reports this, with its traceback
        if not needs_answers:
            return


def scored(tokens: list[int], prompt: str, reward: Reward, data: Rows, row: int, tokenizer: Any, stops: Any) -> Any:
    """Return a reply with its text, its `reward`, its `length` and whether it was `cut`, or else a `RewardError`."""
    is_cut = tokens[-1] not in (stops or ())
    text = tokenizer.decode(tokens[: len(tokens) - 1 + is_cut])  # tags such as <think> may be special tokens
    try:
        figures = figures_of(reward, read_reply(text, prompt, tags_of(tokenizer)), fields(data, row), data[WHERE][row])
    except RewardError as error:
        return error
    return {"prompt": prompt, "text": text, **figures, "length": len(tokens), "cut": is_cut, "tokens": tokens}


def scored_groups(
    drawn: Mapping[int, list[list[int]]], reward: Reward, data: Rows, rows: Sequence[int], tokenizer: Any, stops: Any
) -> Groups:
    """Score replies that are already sampled, one after another, and return them `gathered`. Every rank must call it.

    `drawn` has the replies that this rank sampled, by their place in `rows`.
    """
    groups = {}
    for place, replies in drawn.items():
        prompt = tokenizer.decode(data["input_ids"][rows[place]].tolist())
        groups[place] = [scored(tokens, prompt, reward, data, rows[place], tokenizer, stops) for tokens in replies]
    return gathered(groups)


def gathered(groups: dict[int, Any]) -> Groups:
    """Return all ranks' groups in order, or raise the first `RewardError` among them. Every rank must call it."""
    everyones = gather_in_order(groups)
    for group in everyones:
        for reply in group if isinstance(group, list) else [group]:
            if isinstance(reply, RewardError):
                raise reply
    return everyones


def called(name: str, function: Reward, reply: Any, row: dict[str, Any], where: str) -> Any:
    """Return what a user's function gives for a reply, or for the messages that end with one."""
    text = _text_of(reply)
    try:
        return call(function, reply, row)
    except UsageError as error:
        raise RewardError(f"{where}: {error}") from None
    except (Exception, SystemExit, CancelledError) as error:  # code in a reply may call exit()
        own_frames = traceback.format_exception(type(error), error, users_frames(error))
        fault = f"failed on the reply {text[:400]!r}.\n{''.join(own_frames).rstrip()}"
        raise RewardError(f"{where}: the {name} function {fault}") from None


def figures_of(reward: Reward, reply: Any, row: dict[str, Any], where: str) -> dict[str, float]:
    """Return the `reward`, and any other figures that the function gives beside it in a dict."""
    text, given = _text_of(reply), called("reward", reward, reply, row, where)
    figures = dict(given) if isinstance(given, Mapping) else {"reward": given}
    if "reward" not in figures:
        raise RewardError(f"{where}: the reward function's dict needs the key 'reward', but has {[*figures]}.")
    for name, value in figures.items():
        if not isinstance(name, str) or name in TAKEN or name.startswith("eval_"):
            raise RewardError(f"{where}: the reward function's figure {name!r} needs another name.")
        if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, Real) or not math.isfinite(value):
            fault = f"must be a finite number, but is {value!r} for the reply {text[:80]!r}."
            raise RewardError(f"{where}: the {name} {fault}")
        figures[name] = float(value)
    return figures


def _text_of(reply: Any) -> str:
    return reply if isinstance(reply, str) else reply[-1]["content"]


def totals(groups: Groups) -> dict[str, Any]:
    """Return, for `Log.add`, the sum of each number that these groups' replies have, their spread and entropy."""
    replies = [reply for group in groups for reply in group]
    scores = [np.array([reply["reward"] for reply in group]) for group in groups]
    sums = _sums(replies) | {
        "reward_std": sum(len(group) * group.std(ddof=1) for group in scores if len(group) > 1),
        "frac_reward_zero_std": sum(len(group) for group in scores if group.min() == group.max()),
    }
    # A token is drawn from the policy itself, so its expected surprise is the entropy, and no logits are needed.
    surprise = -np.array([logprob for reply in replies for logprob in reply.get("logprobs", ())])
    return {"targets": len(replies), "rows": len(groups), **sums, "per_token": {"entropy": surprise}}


def shown(replies: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return scored replies in the form that the log and the predictions take."""
    return [{name: value for name, value in reply.items() if name not in NOT_SHOWN} for reply in replies]


def as_samples(group: list[dict[str, Any]], advantages: Tensor, data: Rows, row: int) -> list[dict[str, Any]]:
    """Return a row's group for `Log.samples`, each reply with the row's number, its place and its own advantage."""
    pairs = zip(shown(group), advantages.tolist(), strict=True)
    return [{"row": int(row), "where": data[WHERE][row], **reply, "advantage": advantage} for reply, advantage in pairs]


def score(replies: list[dict[str, Any]]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the mean of each number, and the predictions, given one scored reply for each evaluation row."""
    return {f"eval_{name}": total / len(replies) for name, total in _sums(replies).items()}, shown(replies)


def _sums(replies: list[dict[str, Any]]) -> dict[str, float]:
    names = dict.fromkeys(name for reply in replies for name, value in reply.items() if isinstance(value, int | float))
    return {name: sum(reply.get(name, 0) for reply in replies) for name in names}
