"""Settings for a recipe that serves several objectives, each with flags of its own."""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass
from typing import Any

from rawloop.errors import UsageError, suggest
from rawloop.run.settings import files_and_flags, parse_settings, presets, read_yaml, yaml_entries


def parse_task(common: Any, by_objective: Mapping[str, tuple[type, ...]], argv: Sequence[str]) -> Any:
    """Return settings with the flags of `common`, which has `task` and `objective`, and those of that objective.

    `--task` names an objective, or a preset that names one.
    """
    groups = [common, *(group for own in by_objective.values() for group in own)]
    kinds = {name: kind for group in groups for name, kind in typing.get_type_hints(group).items()}

    def written(name: str) -> str | None:
        files, flags = files_and_flags([word for word in argv if word not in ("--help", "-h")], kinds)
        entries = [*(entry for file in files for entry in yaml_entries(read_yaml(file).items())), *flags]
        return next((str(text) for key, text, _ in reversed(entries) if key == name and text), None)

    task = written("task")
    if task is not None and task not in by_objective:
        if task not in presets():
            hint = suggest(task, [*by_objective, *presets()])
            raise UsageError(f"--task: no objective or preset named {task}.{hint}")
        argv = ["--config", task, *argv]
    objective = str(task if task in by_objective else written("objective") or common.objective)
    if objective not in by_objective or written("objective") not in (None, objective):
        known = ", ".join(by_objective)
        raise UsageError(f"These settings are not for {task or 'this recipe'}. --task takes one of {known}.")
    settings_class = make_dataclass("Args", [], bases=(common, *by_objective[objective]))
    settings_class.__module__ = common.__module__  # whose docstring heads --help
    args: Any = parse_settings(settings_class, ["--objective", objective, *argv])
    args.task = None  # resolved, so that run.yaml repeats the run without the preset
    return args
