"""The columns of a pair, which hold its prompt once and then its two answers."""

from itertools import pairwise

import numpy as np

from rawloop.data.cache import BRANCHES, Rows
from rawloop.text.chat.messages import Extras, Messages
from rawloop.text.chat.render import Chat
from rawloop.text.chat.template import ChatTemplate
from rawloop.trees import shared_start

Row = dict[str, list[int]]
SIDES = ("chosen", "rejected")
# A pair that is dropped. Most others fill only the first two columns.
EMPTY: Row = {
    "input_ids": [],
    "parts": [0, 0, 0],  # the lengths of the prompt and of each answer
    "unscored": [],  # where the answers have tokens that are only read
    BRANCHES: [],  # where they have replies that see a rewritten history
    "rendered_ids": [],  # the two conversations as transformers renders them, if that differs
    "rendered_parts": [],
}


def split_texts(prompt: list[int], wholes: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """Return the prompt and the answers. A token that spans the end of the prompt belongs to the answers."""
    shared = min(min(shared_start(prompt, whole), len(whole) - 1) for whole in wholes)
    return prompt[:shared], [whole[shared:] for whole in wholes]


def of_texts(prompt: list[int], answers: list[list[int]], max_length: int) -> Row:
    chosen, rejected = (answer[: max(max_length - len(prompt), 0)] for answer in answers)
    return EMPTY if chosen == rejected else EMPTY | _joined(prompt, chosen, rejected)


def of_chats(chats: list[Chat], wholes: list[Messages], extras: Extras, template: ChatTemplate, max_length: int) -> Row:
    first, second = chats
    if first.tokens == second.tokens or not all(True in chat.trained for chat in chats):
        return EMPTY
    # The shared part ends before any token that is trained, and before any that a later branch does not see.
    first_trained = [chat.trained.index(True) for chat in chats]
    fork_positions = [chat.positions[at] for chat in chats for at in chat.forks]
    if not (shared := min(shared_start(first.tokens, second.tokens), *first_trained, *fork_positions)):
        return EMPTY
    row = EMPTY | _joined(first.tokens[:shared], first.tokens[shared:], second.tokens[shared:])
    scored = first.trained[shared:] + second.trained[shared:]
    row["unscored"] = [at for at, is_scored in enumerate(scored, shared) if not is_scored]
    row[BRANCHES] = first.branches() + second.branches(len(first.tokens) - shared)
    if not all(chat.last and chat.last.is_stock and chat.last.tokens == chat.tokens for chat in chats):
        one, other = (template.control.tokens(template.render(whole, extras))[:max_length] for whole in wholes)
        if (one, other) != (first.tokens, second.tokens):
            shared = max(min(shared_start(one, other), len(one) - 1, len(other) - 1), 1)
            row["rendered_ids"], row["rendered_parts"] = _joined(one[:shared], one[shared:], other[shared:]).values()
    return row


def prompt_in(data: Rows, row: int) -> np.ndarray:
    return data["input_ids"][row][: data["parts"][row][0]]


def answers_in(data: Rows, row: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return each answer's tokens, which of them are scored, and its branches."""
    tokens, forks = data["input_ids"][row], data[BRANCHES][row].reshape(-1, 2)
    scored = np.ones(len(tokens), bool)
    scored[data["unscored"][row]] = False
    answers = []
    for start, end in pairwise(np.cumsum(data["parts"][row])):
        own_forks = forks[(start <= forks[:, 0]) & (forks[:, 0] < end)]
        answers.append((tokens[start:end], scored[start:end], own_forks - [start, 0]))
    return answers


def _joined(prompt: list[int], chosen: list[int], rejected: list[int]) -> Row:
    return {"input_ids": prompt + chosen + rejected, "parts": [len(prompt), len(chosen), len(rejected)]}
