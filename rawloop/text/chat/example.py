"""An example: what every language recipe makes of a row, between the reader and the tokens."""

import json
from dataclasses import dataclass, field
from typing import Any

from rawloop.data.prepare import as_text
from rawloop.text.chat.messages import Extras, Messages


@dataclass(frozen=True)
class Example:
    """A prompt with no ending (to sample from), one (to train on) or two (the chosen and the rejected).

    Plain text is made of turns too, but goes through no template. Its replies are trained, and end with EOS unless
    they are marked `unfinished`. A row that is tokenised already is one reply with `input_ids` and `labels`.
    """

    prompt: Messages
    wholes: list[Messages]  # the prompt with each ending, because neither a template nor a tokenizer takes one alone
    is_chat: bool = False
    extras: Extras = field(default_factory=dict)

    def sequences(self) -> list[Messages]:
        """Return what is tokenised: the one whole if there is just one, and otherwise the prompt and each whole."""
        return self.wholes if len(self.wholes) == 1 else [self.prompt, *self.wholes]

    def texts(self) -> list[str]:
        return [turn["content"] for turns in self.sequences() for turn in turns]


def text_turn(text: str, *, is_reply: bool) -> dict[str, Any]:
    return {"role": "assistant" if is_reply else "user", "content": text}


def is_trained(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and bool(turn.get("weight", 1))


def ends_with_eos(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and not turn.get("unfinished")


def one_ending(turns: Messages, extras: Extras | None = None) -> Example:
    """Return the example whose ending begins at the first trained reply. Given `extras`, even none, it is a chat."""
    first_reply = next((at for at, turn in enumerate(turns) if is_trained(turn)), 0)
    return Example(turns[:first_reply], [turns], extras is not None, extras or {})


def completing(*texts: str) -> Example:
    """Return a plain text to train on, or a prompt and its completion."""
    return one_ending([text_turn(text, is_reply=at == len(texts)) for at, text in enumerate(texts, 1)])


def from_texts(prompt: str, *wholes: str) -> Example:
    """Return a plain prompt alone, or with two texts that begin with it."""
    return Example([text_turn(prompt, is_reply=False)], [[text_turn(text, is_reply=True)] for text in wholes])


def from_tokens(input_ids: list[int], labels: list[int]) -> Example:
    return one_ending([text_turn("", is_reply=True) | {"input_ids": input_ids, "labels": labels}])


# The rows' digest covers the JSON below, and a run knows its data by that digest. Any change to these shapes would
# keep stored runs from continuing. No other code depends on them.


def to_json(example: Example) -> Any:
    if len(example.wholes) != 1 and example.is_chat:
        return {"chats": example.sequences(), "tools": None} | example.extras
    if len(example.wholes) != 1:
        return {"texts": example.texts()}
    (turns,) = example.wholes
    if example.is_chat:
        return {"messages": turns} | example.extras if example.extras else turns
    if "input_ids" in turns[0]:
        return [turns[0]["input_ids"], turns[0]["labels"]]
    return [[turn["content"], is_trained(turn), ends_with_eos(turn)] for turn in turns]


def from_json(value: Any) -> Example:
    if isinstance(value, dict):
        extras = dict(value)
        if "texts" in value:
            return from_texts(*value["texts"])
        if "messages" in value:
            return one_ending(extras.pop("messages"), extras)
        prompt, *wholes = extras.pop("chats")
        return Example(prompt, wholes, True, extras)
    if isinstance(value[0], dict):
        return one_ending(value, {})
    if isinstance(value[0][0], int):
        return from_tokens(*value)
    return one_ending([text_turn(text, is_reply=trained) | {"unfinished": not eos} for text, trained, eos in value])


def dumps(example: Example) -> str:
    return json.dumps(to_json(example), ensure_ascii=False)


def loads(text: str) -> Example:
    return from_json(json.loads(text))


def as_row(example: Example, where: str) -> dict[str, Any]:
    """Return the columns that keep an example. One that is too long, or is not valid Unicode, is an error."""
    row = {"example": as_text(dumps(example), "row", where)}
    return row if len(example.wholes) == 1 else row | {"is_chat": example.is_chat}  # part of the digest too
