"""The model card of an export. People publish it, so it holds no rows of data, no paths and no secrets."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rawloop.checkpoint.manifest import CARD, MANIFEST, changes, rewrite
from rawloop.run.identity import FIRST_READING
from rawloop.run.log import json_line
from rawloop.run.model_identity import CONTENTS
from rawloop.version import __version__

RESULTS_HEADING = "\n## Final metrics\n"
LONGEST_SETTING = 200  # characters; a longer one is more likely to be data
SECRET = re.compile(r"(^|_)(token|key|secret|password|credentials?)$", re.IGNORECASE)
# A slash that starts a word, unlike those in `org/model`, `</s>` or `{a}/{b}`; or a path of Windows.
PATH = re.compile(r"(?<![^\W_])(?<![<})\]])/\S|\b[A-Za-z]:\\|\\\\\w")
TASKS = {
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
}


def card_text(model: Any, base: str | None, revision: str | None, settings: Mapping[str, Any], *, adapter: bool) -> str:
    """Return the card, in the hub's format, of a model or of its adapter. Its metrics come later."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__} & {"transformers", "diffusers"}
    is_on_hub = bool(base and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base, re.ASCII) and not Path(base).exists())
    header = {
        "library_name": "peft" if adapter else min(libraries, default=None),
        "pipeline_tag": next((task for ending, task in TASKS.items() if type(model).__name__.endswith(ending)), None),
        "base_model": base if is_on_hub else None,
        "base_model_relation": is_on_hub and ("adapter" if adapter else "finetune"),
        "tags": ["rawloop"],
    }
    origin = f"from `{base}`" if is_on_hub else "from a local model" if base else "from scratch"
    unused = ("lora_", "use_rslora", "load_in_4bit") * (not settings.get("lora_r")) + ("scratch_",) * bool(base)
    hidden = ("script", "model_name_or_path", "revision", CONTENTS, FIRST_READING)
    shown = {
        "recipe": Path(sys.argv[0]).name,
        "base": base if is_on_hub else base and Path(base).name,
        "revision": revision,
    }
    shown |= {name: value for name, value in settings.items() if name not in hidden and not name.startswith(unused)}
    return (
        f"---\n{yaml.safe_dump({name: value for name, value in header.items() if value}, sort_keys=False)}---\n\n"
        f"# {'An adapter' if adapter else 'A model'} trained {origin}\n\n"
        f"It was trained with rawloop {__version__}, which is not needed to load it.\n\n"
        f"## Settings\n{_as_code(shown)}"
    )


def add_metrics(folder: Path, metrics: Mapping[str, float]) -> None:
    """End an export's card with these metrics. A card that someone has edited is theirs, and is left alone."""
    if (folder / CARD).exists() and not {CARD, MANIFEST} & changes(folder, read_all=False).keys():
        text = (folder / CARD).read_text(encoding="utf-8").partition(RESULTS_HEADING)[0]
        rewrite(folder, CARD, text + metrics_text(metrics))


def metrics_text(metrics: Mapping[str, float]) -> str:
    rounded = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in metrics.items()}
    return RESULTS_HEADING + _as_code(rounded) if metrics else ""


def _as_code(values: Mapping[str, Any]) -> str:
    """Each value is JSON after its name, on one line, so nothing in it can end the block or be taken for markup."""
    lines = []
    for name, value in values.items():
        key, text = (json_line(_public(item)).rstrip() for item in (name, value))
        if value not in (None, "", [], ()) and not _is_secret(name, value) and len(text) <= LONGEST_SETTING:
            lines.append(f"{name if name.isidentifier() else key}: {text}\n")
    return f"\n```yaml\n{''.join(lines)}```\n"


def _is_secret(name: Any, value: Any) -> bool:
    return isinstance(value, str) and bool(SECRET.search(str(name)))


def _public(value: Any) -> Any:
    """Return the value as JSON data, with each path cut down to its last name."""
    if isinstance(value, Mapping):
        return {_public(name): _public(item) for name, item in value.items() if not _is_secret(name, item)}
    if isinstance(value, list | tuple):
        return [*map(_public, value)]
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1].partition("?")[0] if PATH.search(text) else text
