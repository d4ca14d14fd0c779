"""Find the replies in a conversation as any chat template renders it, with no help from the template."""

from typing import Any

from jinja2 import TemplateError

from rawloop.errors import UsageError

Messages = list[dict[str, Any]]
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
STAND_IN = "\ue000"  # a private-use character, which no real reply begins or ends with


def as_messages(value: Any, where: str) -> Messages:
    """Return `role` and `content` pairs, from those or from ShareGPT's `from` and `value`."""
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UsageError(f"{where}: the messages should be a list of objects with a role and a content.")
    messages = []
    for number, turn in enumerate(value, 1):
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if not isinstance(role, str) or not isinstance(content, str):
            raise UsageError(f"{where}: message {number} needs a role and a content, both as text.")
        messages.append({"role": ROLES.get(role.lower(), role.lower()), "content": content})
    return messages


def encode_chat(messages: Messages, tokenizer: Any) -> tuple[list[int], list[bool]]:
    """Return a conversation's tokens, and which are trained: each reply and the token that ends its turn."""
    text = _render(messages, tokenizer)
    # The template writes its own special tokens; letting the tokenizer add more would double the BOS.
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, offsets = encoded["input_ids"], encoded["offset_mapping"]
    trained = [False] * len(tokens)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        # Whatever changes when only this reply changes is the reply, however the template trims or wraps it.
        other = _render([*messages[:index], {**message, "content": STAND_IN}, *messages[index + 1 :]], tokenizer)
        if other == text:
            continue
        start = _shared_start(text, other)
        end = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
        last = next(
            (at for at, (low, high) in enumerate(offsets) if high > end and text[max(low, end) : high].strip()), None
        )
        if last is None or tokens[last] not in tokenizer.added_tokens_decoder:
            raise UsageError(
                "The chat template does not end a reply with a special token, so the model could not learn to stop. "
                "Give another with --chat_template."
            )
        for at in range(last + 1):
            trained[at] |= offsets[at][1] > start or offsets[at][0] >= start
    return tokens, trained


def end_of_turn(tokenizer: Any) -> int:
    """Return the token that closes a reply."""
    tokens, trained = encode_chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], tokenizer)
    return [token for token, wanted in zip(tokens, trained, strict=True) if wanted][-1]


def _shared_start(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def _render(messages: Messages, tokenizer: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except TemplateError as error:
        start = messages[0]["content"][:60]
        raise UsageError(f"The chat template refuses the conversation that starts {start!r}: {error}") from None
