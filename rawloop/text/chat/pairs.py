"""For `token_rows`: a pair as its prompt, once, and then its two answers."""

from collections import Counter
from typing import Any

from rawloop.data.cache import BRANCHES, Columns
from rawloop.text.chat.control import shared_start
from rawloop.text.chat.encoding import encode_endings
from rawloop.text.chat.fitting import fit_tokens
from rawloop.text.chat.messages import only_read
from rawloop.text.chat.open_rows import chats_in, text_tokens
from rawloop.text.chat.render import as_meant
from rawloop.text.chat.template import ChatTemplate

Row = dict[str, list[int]]
DROPPED: Row = {"parts": [0, 0, 0]}


def encode_pairs(
    batch: Columns,
    counts: Counter[str],
    tokenizer: Any,
    *,
    template: str | None,
    date: str,
    max_length: int,
    control: str,
    stops: list[int],
) -> Columns:
    """Return `input_ids` and the lengths of their three `parts`. The other columns are empty for most rows.

    `unscored` lists the answers' tokens that are only read, and `branches` those that see a rewritten history. Where
    that makes them differ from the two conversations as transformers renders them, those are in `rendered_ids`.
    """
    if template:
        chat_template = ChatTemplate(tokenizer, date=date)
        rows = [_chat_pair(example, chat_template, control, max_length, counts) for example in batch["example"]]
    else:
        texts = text_tokens(batch["example"], counts, tokenizer, control=control, stops=stops)
        frame = set(tokenizer.added_tokens_decoder)
        start = [tokenizer.bos_token_id or tokenizer.eos_token_id]
        rows = [_text_pair(prompt, wholes, frame, start, max_length, counts) for prompt, *wholes in texts]
    names = ("input_ids", "parts", "unscored", BRANCHES, "rendered_ids", "rendered_parts")
    return {name: [row.get(name, []) for row in rows] for name in names}


def _text_pair(
    prompt: list[int], wholes: list[list[int]], frame: set[int], start: list[int], max_length: int, counts: Counter[str]
) -> Row:
    # Where a token spans the end of the prompt, it belongs to the answers.
    shared = min(min(shared_start(prompt, whole), len(whole) - 1) for whole in wholes)
    answers = [whole[shared:] for whole in wholes]
    counts[f"cut to {max_length} tokens"] += max(map(len, wholes)) > max_length
    # The prompt gives way first, down to a quarter of the row, so that the answers keep what sets them apart.
    prompt = fit_tokens(prompt[:shared], frame, max(max_length - max(map(len, answers)), max_length // 4)) or start
    chosen, rejected = (answer[: max(max_length - len(prompt), 0)] for answer in answers)
    return _joined(prompt, chosen, rejected) if chosen != rejected else DROPPED


def _chat_pair(example: str, template: ChatTemplate, control: str, max_length: int, counts: Counter[str]) -> Row:
    (prompt, *wholes), extras = as_meant(*chats_in(example), template, control, counts)
    endings = [whole[len(prompt) :] for whole in wholes]
    chats, wholes = encode_endings(only_read(prompt), endings, extras, template, max_length, counts)
    first, second = chats
    if first.tokens == second.tokens or not all(True in chat.trained for chat in chats):
        return DROPPED
    # The answers share nothing that either trains, or that a branch of either does not see.
    limits = [chat.trained.index(True) for chat in chats] + [chat.positions[at] for chat in chats for at in chat.forks]
    if not (shared := min(shared_start(first.tokens, second.tokens), *limits)):
        return DROPPED
    row = _joined(first.tokens[:shared], first.tokens[shared:], second.tokens[shared:])
    scored = first.trained[shared:] + second.trained[shared:]
    row["unscored"] = [at for at, is_scored in enumerate(scored, shared) if not is_scored]
    row[BRANCHES] = first.branches() + second.branches(len(first.tokens) - shared)
    if not all(chat.last and chat.last.is_stock and chat.last.tokens == chat.tokens for chat in chats):
        one, other = (template.control.tokens(template.render(whole, extras))[:max_length] for whole in wholes)
        if (one, other) != (first.tokens, second.tokens):
            shared = max(min(shared_start(one, other), len(one) - 1, len(other) - 1), 1)
            row["rendered_ids"], row["rendered_parts"] = _joined(one[:shared], one[shared:], other[shared:]).values()
    return row


def _joined(*parts: list[int]) -> Row:
    return {"input_ids": parts[0] + parts[1] + parts[2], "parts": [*map(len, parts)]}
