"""A model's inputs from plain texts, with special tokens' strings read alike in training and afterwards."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from rawloop.checkpoint.manifest import read_manifest
from rawloop.data.cache import Columns
from rawloop.errors import UsageError
from rawloop.models.loading import positions_of
from rawloop.models.rope import rope_by_mask
from rawloop.text.chat.control import control_strings


def encode_texts(
    texts: Columns,
    counts: Counter[str],
    tokenizer: Any,
    *,
    max_length: int,
    as_text: bool,
    format: str = "",
    **options: Any,
) -> dict[str, list[Any]]:
    """Return `tokenizer(**texts, **options)`, with special strings read as asked, and long rows cut and counted.

    `texts` has `text`, and perhaps `text_pair` or `text_target`. The special strings of their `format` stay tokens.
    """
    options |= {"return_attention_mask": False, "verbose": False}
    encoded, control = dict(tokenizer(**texts, **options)), control_strings(tokenizer)

    def encode_again(row: int, reader: Any, **cut: Any) -> None:
        for name, value in reader(**{side: texts[side][row] for side in texts}, **cut, **options).items():
            encoded[name][row] = value

    for row, sides in enumerate(zip(*texts.values(), strict=True)):
        reader = control.choose(sides, counts, as_text=as_text, format=format)
        if reader is not tokenizer:
            encode_again(row, reader)
        if any(len(column[row]) > max_length for column in encoded.values()):
            counts[f"cut to {max_length} tokens"] += 1
            encode_again(row, reader, truncation=True, max_length=max_length)  # it keeps its frame, such as </s>
    return encoded


def trained_control(folder: str) -> str:
    """Return the `control_strings` that a run's model was trained with, and "auto" for any other model."""
    settings = (read_manifest(Path(folder).expanduser()) or {}).get("settings") or {}
    return settings.get("control_strings") or "auto"


def framed(
    texts: Sequence[str], tokenizer: Any, frame: Callable[[str], str], *, control: str | None, is_prompt: bool = False
) -> tuple[list[str], Any]:
    """Return each text in its frame, such as a prefix or a chat template, and the tokenizer that must read them.

    The frame's special strings are tokens. Those of a text are as `control` says; under "auto" they are tokens only
    in a prompt whose frame has none, because such a prompt is often formatted beforehand.
    """
    strings, bare_frame = control_strings(tokenizer), frame("")
    frame_has_some = bool(strings.pattern.search(bare_frame))
    if control == "tokens" or (control == "auto" and is_prompt and not frame_has_some):
        return [*map(frame, texts)], tokenizer
    whole = [frame(strings.protect(text) if frame_has_some else text) for text in texts]
    return whole, strings.choose(whole, Counter(), as_text=True, format=bare_frame)


def padded(
    texts: Sequence[str], model: Any, tokenizer: Any, prefix: str, control: str | None, *, end: str = "", **options: Any
) -> Any:
    """Return a batch for the model, with `prefix` before each text and `end` after each that lacks it."""

    def frame(text: str) -> str:
        return prefix + text + ("" if text.rstrip().endswith(end) else end)

    texts, reader = framed(texts, tokenizer, frame, control=control)
    inputs = reader(texts, padding=True, padding_side="right", return_tensors="pt", verbose=False, **options)
    if (length := inputs["input_ids"].shape[1]) > positions_of(model.config):
        raise UsageError(f"An input has {length} tokens, but this model reads only {positions_of(model.config)}.")
    return inputs.to(model.device)


def logits_of(model: Any, inputs: Any) -> Tensor:
    """Return the logits of a `padded` batch, in which each row gets what it would get alone."""
    with rope_by_mask(model, inputs["attention_mask"]):
        return model(**inputs).logits
