"""Which models a run's flags name, and whether they are still the ones that it began with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rawloop.errors import UsageError
from rawloop.models.fingerprint import describe_model

REVISIONS = {"model_name_or_path": "revision", "teacher_model_name_or_path": "teacher_revision"}
MODEL_FLAGS = (*REVISIONS, "config_name", "pretrained_transformer_path", "ref_model_name_or_path")
CONTENTS = "model_contents"  # the setting that holds `describe_models`


def with_plain_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with `./dir/` spelt as `dir`."""
    named = (name for name in (*MODEL_FLAGS, "tokenizer_name") if isinstance(settings.get(name), str))
    return {**settings, **{name: os.path.normpath(settings[name]) for name in named}}


def starting_flag(settings: Mapping[str, Any]) -> str:
    """Return the flag that names the weights which training starts from."""
    return "pretrained_transformer_path" if settings.get("pretrained_transformer_path") else "model_name_or_path"


def describe_models(settings: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Return, for each flag that names a model, what identifies that model's content."""
    described = {}
    for flag in MODEL_FLAGS:
        if name := settings.get(flag):
            revision = settings.get(REVISIONS.get(flag, ""))
            described[flag] = describe_model(str(name), revision, weights=flag != "config_name")
    return {flag: content for flag, content in described.items() if content}


def refuse_other_model(saved: Path, flag: str, before: Mapping[str, str], now: Mapping[str, str]) -> None:
    if changed := sorted(name for name in {*before, *now} if before.get(name) != now.get(name)):
        how, advice = f"{', '.join(changed[:5])} changed", "Name the model as it was"
        if "commit" in before:
            how = f"it was the commit {before['commit']}"
            pin = f"Add --{REVISIONS.get(flag, 'revision')} {before['commit']}"
            advice = pin if "commit" in now and flag != "ref_model_name_or_path" else "Name that model"
        raise UsageError(
            f"{saved} was trained from another model than --{flag} names now: {how}. {advice} to continue that run, or "
            "use another --output_dir for a new one."
        )
