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
PLAIN_IMAGE_TEMPLATE = PLAIN_TEMPLATE.replace(
    " + message['content'] }}",
    " }}{% for part in message['content'] %}{{ part['text'] if part['type'] == 'text' else '<image>\\n' }}{% endfor %}",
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


def encode_chat(messages: Messages, tokenizer: Any, processor: Any = None) -> tuple[list[int], list[bool]]:
    """Return a conversation's tokens, and which are trained: each reply and the token that ends its turn.

    With a `processor`, its template is used, and a message may begin with a number of `images`.
    """
    text = render_chat(messages, processor or tokenizer)
    # The template writes its own special tokens; letting the tokenizer add more would double the BOS.
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, offsets = encoded["input_ids"], encoded["offset_mapping"]
    trained = [False] * len(tokens)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        # Whatever changes when only this reply changes is the reply, however the template trims or wraps it.
        changed = [*messages[:index], {**message, "content": STAND_IN}, *messages[index + 1 :]]
        other = render_chat(changed, processor or tokenizer)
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


def end_of_turn(tokenizer: Any, processor: Any = None) -> int:
    """Return the token that closes a reply."""
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    tokens, trained = encode_chat(messages, tokenizer, processor)
    return [token for token, wanted in zip(tokens, trained, strict=True) if wanted][-1]


def _shared_start(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def render_chat(messages: Messages, owner: Any, *, ask: bool = False) -> str:
    """Return the text that the template of a tokenizer or a processor makes; with `ask`, up to the next reply."""
    turns = messages
    if hasattr(owner, "image_processor"):
        turns = [
            {
                "role": turn["role"],
                "content": [*[{"type": "image"}] * turn.get("images", 0), {"type": "text", "text": turn["content"]}],
            }
            for turn in messages
        ]
    try:
        return owner.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask)
    except TemplateError as error:
        start = messages[0]["content"][:60]
        raise UsageError(f"The chat template refuses the conversation that starts {start!r}: {error}") from None
