"""The inputs of a trained model, with special tokens' strings read as they were in training."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rawloop.checkpoint.manifest import read_manifest
from rawloop.text.chat.control import control_strings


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
