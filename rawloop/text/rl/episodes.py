"""Episodes: a model's replies in turn with its tools' results and an environment's messages."""

import copy
import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from rawloop import packing
from rawloop.data.cache import WHERE, Rows
from rawloop.errors import UsageError
from rawloop.run.flags import refuse_unused
from rawloop.run.models import length_limit
from rawloop.run.settings import flag
from rawloop.samples import guessing
from rawloop.sampling.kv_cache import Reply
from rawloop.sampling.sampler import Sampler
from rawloop.text import prompts
from rawloop.text.chat.control import mended
from rawloop.text.chat.encoding import restored
from rawloop.text.chat.fitting import both_ends
from rawloop.text.chat.messages import Messages, as_messages
from rawloop.text.chat.reasoning import read_reply, tags_of
from rawloop.text.chat.template import ChatTemplate
from rawloop.text.chat.transcript import Transcript, as_plain
from rawloop.text.lm_data import DEFAULT_MAX_LENGTH
from rawloop.text.rl import rewards
from rawloop.text.rl.tool_calls import ToolWatch as ToolWatch
from rawloop.text.rl.tool_calls import run_call
from rawloop.text.rl.tools import Call, Reader, Tool, call_reader, describe
from rawloop.text.rl.workers import Timer, side_by_side

TOKENS_IN_A_TAG = 64  # at most, even byte by byte
OfMessages = Callable[[Messages, dict[str, Any]], Any]
EMPTY_CHAT = [{"role": "user", "content": ""}, {"role": "assistant", "content": ""}]


@dataclass
class EpisodeFlags(prompts.PromptFlags):
    """The flags that bound an episode."""

    max_length: int | None = flag(None, "The most tokens in an episode. By default 1,024.", fixed=True, low=4)
    max_turns: int = flag(4, "The most replies in an episode.", fixed=True, low=1)
    max_new_tokens: int = flag(256, "The most tokens in a reply.", fixed=True, low=1)
    stop_strings: tuple[str, ...] = flag((), "Texts that end a reply, and stay in it.", fixed=True, commas=False)
    tool_timeout: float = flag(30.0, "Seconds after which a tool's call becomes an error.", low=1e-3, high=1e6)
    tool_threads: int = flag(8, "The most episodes whose tools run at once. With 1, in the main thread.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(self.stop_strings):
            raise UsageError("--stop_strings has an empty text.")
        if self.apply_chat_template is False:
            raise UsageError("--apply_chat_template cannot be false, because an episode is a chat.")

    def limits(self, tokenizer: Any, config: Any) -> dict[str, Any]:
        """Return the arguments of `play` that the flags settle."""
        return {
            "max_turns": self.max_turns,
            "max_new_tokens": self.max_new_tokens,
            "max_length": length_limit(self, config, DEFAULT_MAX_LENGTH),
            "stop_strings": self.stop_strings,
            "tool_timeout": self.tool_timeout,
            "tool_threads": self.tool_threads,
            "synced": self.fsdp,
            "template": ChatTemplate(tokenizer, date=self.chat_date),
        }


def load_data(
    args: EpisodeFlags, *, tools: Sequence[Tool], reward: OfMessages | None = None, read_calls: Reader | None = None
) -> tuple[Any, Any, Any, Any]:
    """As `prompts.load_data`, for prompts that are chats and show these tools. See `play` for `read_calls`."""
    if not tools:
        refuse_unused(args, "while the recipe has no tools", "tool_timeout", "tool_threads")
    options: dict[str, Any] = {"tools": describe(tools), "read_calls": read_calls, "sample": guessing.games}
    if reward:
        options["reward"] = lambda _, row: reward(_copied(EMPTY_CHAT), row | {"rng": random.Random(0)})
    if not (args.has_data() or args.eval_data_path or args.model_name_or_path or args.tokenizer_name):
        refuse_unused(args, "with the sample, which has its own words", "scratch_vocab_size")
        options["tokenizer"] = guessing.tokenizer()
    return prompts.load_data(args, max_new_tokens=args.max_new_tokens, **options)


def try_environment(respond: OfMessages, reward: OfMessages, *splits: Rows | None) -> list[str]:
    """As `rewards.try_reward`, for both functions and an empty first reply."""
    data = next(filter(None, splits))
    messages = [*_prompt_of(data, 0), {"role": "assistant", "content": ""}]

    def both(_: str, row: dict[str, Any]) -> Any:
        row["rng"] = random.Random(0)
        _next_messages(respond, messages, row, "before training")
        return reward(messages, row)

    return [*dict.fromkeys(rewards.try_reward(both, *splits) + [f"eval_{name}" for name in rewards.EPISODE_FIGURES])]


@dataclass
class _Episode:
    where: str
    row: dict[str, Any]
    messages: Messages  # as the user's functions see them
    transcript: Transcript
    figures: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(rewards.EPISODE_FIGURES, 0))
    tokens: list[tuple[list[int], list[int]]] = field(default_factory=list)  # rows to train on, with their labels
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for those labels
    tool_runs: list[tuple[str, str]] = field(default_factory=list)  # each tool that ran, and its traceback if any
    said: list[int] = field(default_factory=list)  # the newest reply without its stop token
    calls: list[Call] = field(default_factory=list)  # in that reply
    result: Callable[[], Any] = list  # waits for the answer to that reply, or at the end for the reward


def play(
    model: Any,
    data: Rows,
    rows: Sequence[int],
    seeds: Sequence[Sequence[int]],
    *,
    tools: Sequence[Tool],
    respond: OfMessages,
    reward: OfMessages,
    template: ChatTemplate,
    count: int,
    max_turns: int,
    max_length: int,
    tool_timeout: float,
    tool_threads: int,
    read_calls: Reader | None = None,
    reward_threads: int = 1,
    waiting: Timer = nullcontext,
    **sampling: Any,
) -> list[Any]:
    """Return for each row a group of `count` scored episodes, or else the `RewardError` of a function that failed.

    The error is not raised, because under FSDP the other ranks still need this one. `sampling` goes to the `Sampler`.
    `read_calls` replaces the reader that suits the template: it returns the calls in a reply's text.
    """
    tokenizer, by_name = template.tokenizer, {tool.__name__: tool for tool in tools}
    read = call_reader(template, describe(tools), read_calls) if tools else lambda _: []
    starts, tags = [data["input_ids"][row] for row in rows], tags_of(tokenizer)
    sampler = Sampler(model, starts, seeds, count=count, max_length=max_length, tokenizer=tokenizer, **sampling)
    groups = [
        [_begun(data, row, [*seed, n], template) for n in range(count)] for row, seed in zip(rows, seeds, strict=True)
    ]
    failures: dict[int, rewards.RewardError] = {}

    def begin_answer(episode: _Episode, reply: Reply) -> None:
        """Add a reply to its episode, and start its tools or `respond`."""
        episode.said = reply.tokens[:-1] if reply.tokens[-1] in sampler.stop_tokens else reply.tokens
        text = read_reply(tokenizer.decode(episode.said), tokenizer.decode(reply.context[-TOKENS_IN_A_TAG:]), tags)
        episode.calls = read(text)
        _note(episode, reply, text)
        if not episode.calls:
            episode.result = start(_next_messages, respond, episode.messages, episode.row, episode.where)
        else:  # after the last turn, nobody would read their results
            episode.result = start_tools(results_of, episode) if reply.turn + 1 < max_turns else list

    def results_of(episode: _Episode) -> Messages:
        results = []
        for call in episode.calls:
            result, episode.row = run_call(call, by_name, episode.row, tool_timeout)
            episode.figures["tool_errors"] += result.is_error
            episode.tool_runs += [(result.tool, result.traceback)] if result.tool else []
            results.append({"role": "tool", "name": _name_of(call), "content": result.text})
        return results

    def go_on(episode: _Episode, reply: Reply) -> None:
        """Wait for the answer to a reply. Then give the episode another turn, or else start its reward."""
        if (new := episode.result()) and reply.turn + 1 < max_turns:
            new = [turn | {"content": as_plain(both_ends(turn["content"], max_length))} for turn in new]
            episode.transcript.add(episode.said, episode.messages[-1]["content"], [*map(_name_of, episode.calls)], new)
            if len(context := episode.transcript.context()) < max_length:
                episode.messages += new
                return sampler.go_on(reply, context)
        episode.figures["cut"] = bool(new or episode.calls or (reply.is_cut and reply.length == max_length))
        episode.result = start(rewards.figures_of, reward, _copied(episode.messages), episode.row, episode.where)
        ended.append(reply)

    @contextmanager
    def episode_of(reply: Reply) -> Iterator[_Episode]:
        try:
            yield (episode := groups[reply.prompt][reply.number])
        except UsageError as error:
            named = error if isinstance(error, rewards.RewardError) else f"{episode.where}: {error}"
            failures.setdefault(reply.prompt, rewards.RewardError(str(named)))
            sampler.waiting.clear()

    # Answers are taken up by their count, never by the clock, so no batch depends on how long a function takes.
    # The newest are left to run while more is sampled.
    at_once, unanswered, ended = max(tool_threads if tools else 1, reward_threads), list[Reply](), list[Reply]()
    with side_by_side(tool_threads, waiting) as start_tools, side_by_side(reward_threads, waiting) as start:
        while (stopped := sampler.run(keep=unanswered)) or unanswered:
            for reply in stopped:
                begin_answer(groups[reply.prompt][reply.number], reply)
            due = unanswered if len(unanswered) >= at_once or not stopped else []
            for reply in due:
                with episode_of(reply) as episode:
                    go_on(episode, reply)
            unanswered = unanswered[len(due) :] + stopped
        for reply in ended:
            with episode_of(reply) as episode:
                episode.figures = episode.result() | episode.figures
    if failures:
        return [failures[min(failures)]] * len(rows)
    return [
        [*map(partial(_as_dict, tokenizer.decode(prompt.tolist())), group)]
        for prompt, group in zip(starts, groups, strict=True)
    ]


def _prompt_of(data: Rows, row: int) -> Messages:
    return restored(mended(data["chat"][row]))[0]


def _begun(data: Rows, row: int, seed: list[int], template: ChatTemplate) -> _Episode:
    fields = rewards.fields(data, row) | {"rng": random.Random(json.dumps([*map(int, seed)]))}
    return _Episode(data[WHERE][row], fields, _prompt_of(data, row), Transcript(template, *restored(data["chat"][row])))


def _copied(messages: Messages) -> Messages:
    return copy.deepcopy(messages)  # whatever a user's function does to them, the log keeps what the model wrote


def _next_messages(respond: OfMessages, messages: Messages, row: dict[str, Any], where: str) -> Messages:
    given = rewards.called("respond", respond, _copied(messages), row, where)
    if given is None:
        return []
    turns = {"role": "user", "content": as_plain(given)} if isinstance(given, str) else given
    return as_messages([turns] if isinstance(turns, dict) else turns, "what the respond function returned")


def _name_of(call: Call) -> str:
    return "" if isinstance(call, str) else as_plain(call["name"])


def _note(episode: _Episode, reply: Reply, text: str) -> None:
    valid = [{"type": "function", "function": call} for call in episode.calls if isinstance(call, dict)]
    episode.messages.append({"role": "assistant", "content": text} | ({"tool_calls": valid} if valid else {}))
    counts = {"length": len(reply.tokens), "turns": 1, "cut_replies": reply.is_cut, "tool_calls": len(episode.calls)}
    episode.figures |= {name: episode.figures[name] + more for name, more in counts.items()}
    episode.logprobs += reply.logprobs
    # A reply goes on in the last row if its context does. If the template has rewritten that, it gets a new row.
    rows = episode.tokens
    labels = rows.pop()[1] if rows and reply.context[: len(rows[-1][0])] == rows[-1][0] else []
    labels += [packing.IGNORE] * (len(reply.context) - len(labels))
    rows.append((reply.context + reply.tokens, labels + reply.tokens))


def _as_dict(prompt: str, episode: _Episode) -> dict[str, Any]:
    messages = [turn | {"content": str(turn["content"])} for turn in episode.messages]
    text = "\n".join(turn["content"] for turn in messages[episode.transcript.prompt_turns :])
    shown = {"prompt": prompt, "text": text, "messages": messages, **episode.figures}
    return shown | {"tokens": episode.tokens, "logprobs": episode.logprobs, "tool_runs": episode.tool_runs}


def pack(groups: rewards.Groups) -> packing.Packed:
    """Return a batch whose targets are the sampled tokens of these groups, each in the context that it was sampled in.

    `rows` numbers the episodes. It repeats one whose earlier turns the template rewrote.
    """
    episodes = [episode for group in groups for episode in group]
    owners = [number for number, episode in enumerate(episodes) for _ in episode["tokens"]]
    rows = [row for episode in episodes for row in episode["tokens"]]
    data = {"input_ids": [tokens for tokens, _ in rows], "labels": [labels for _, labels in rows]}
    return replace(packing.pack(data, range(len(rows))), rows=owners)


def sizes(groups: rewards.Groups) -> np.ndarray:
    """Return the tokens of each group, for `cut_groups`. Each row counts what it shares, so it is a ceiling."""
    return np.array([sum(len(tokens) for episode in group for tokens, _ in episode["tokens"]) for group in groups])


def padded_sizes(groups: rewards.Groups) -> np.ndarray:
    """Return a ceiling on the tokens of each episode once its rows are padded, as `[groups, episodes]`."""
    most_rows = max(len(episode["tokens"]) for group in groups for episode in group)
    longest = [[max(len(tokens) for tokens, _ in episode["tokens"]) for episode in group] for group in groups]
    return most_rows * np.array(longest)
