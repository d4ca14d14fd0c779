"""`rawloop plot`: compare runs, in a table of their settings and results and in a picture of their curves."""

import json
import math
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from rawloop.data.files import read_lines
from rawloop.errors import UsageError, import_extra, say
from rawloop.run.log import higher_is_better
from rawloop.run.released import run_file_in

Curves = dict[str, dict[int, float]]  # for each figure, its value by step
NOT_COMPARED = ("output_dir", "resume_from_checkpoint", "stop_after_step")  # they say how a run was started


class Run(NamedTuple):
    name: str
    settings: dict[str, Any]
    curves: Curves


def read_curves(path: Path) -> Curves:
    """Return every figure in a metrics.jsonl. A line that a kill tore is passed over."""
    if not path.is_file():
        raise UsageError(f"{path.parent} is not a run's folder: it has no metrics.jsonl.")
    curves: Curves = {}
    for text in read_lines(path):
        with suppress(ValueError, KeyError, TypeError, AttributeError, OverflowError):
            line = json.loads(text)
            step = int(line.pop("step"))
            for name in (name for name in line if isinstance(line[name], int | float)):
                curves.setdefault(_as_text(name), {})[step] = float(line[name])
    if not curves:
        raise UsageError(f"{path} has no metrics yet.")
    return curves


def plot_runs(folders: list[Path], output: Path | None) -> Path:
    """Print the table, draw a panel for each figure with a line for each run, and return the picture's path."""
    files = {str(path): path if path.is_file() else path / "metrics.jsonl" for path in map(Path.expanduser, folders)}
    runs = [Run(_as_text(name), run_file_in(file.parent), read_curves(file)) for name, file in files.items()]
    differences = _differences([run.settings for run in runs])
    say(_table(runs, differences))
    labels = [", ".join(f"{name} {values[at]}" for name, values in differences.items()) for at in range(len(runs))]
    if len(runs) == 1 or len(set(labels)) < len(runs):
        labels = [f"{run.name} {label}".strip() for run, label in zip(runs, labels, strict=True)]
    numbered = (Path(f"curves{f'-{number}' * (number > 1)}.png") for number in count(1))
    output = output.expanduser() if output else next(path for path in numbered if not path.exists())
    _draw(runs, [textwrap.fill(label, 150) for label in labels], output)
    return output


def _differences(settings: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Return each run's value of each setting that differs. One that a run's release or script lacks is unknown."""
    found = {}
    for name in dict.fromkeys(name for one in settings for name in one if name not in NOT_COMPARED):
        leaves = {at: dict(_leaves(name, one[name])) for at, one in enumerate(settings) if name in one}
        for leaf in dict.fromkeys(leaf for own in leaves.values() for leaf in own):
            values = {at: _as_text(own.get(leaf)) for at, own in leaves.items()}
            if len(set(values.values())) > 1:
                found[_as_text(leaf)] = [values.get(at, "-") for at in range(len(settings))]
    return found


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item)
    else:
        yield name, value


def _table(runs: list[Run], differences: dict[str, list[str]]) -> str:
    """Return a line for each run. A result has its last value, and an evaluation's also its best, with that step."""
    columns = [["run", *(run.name for run in runs)], *([name, *values] for name, values in differences.items())]
    columns.append(["step", *(str(max(map(max, run.curves.values()))) for run in runs)])
    stated = {str(run.settings.get("metric_for_best_model")): run.settings.get("greater_is_better") for run in runs}
    for name in filter(_is_result, _figures(runs)):
        curves = [run.curves.get(name, {}) for run in runs]
        columns.append([name, *(f"{curve[max(curve)]:.4g}" if curve else "-" for curve in curves)])
        if name.startswith("eval_"):
            is_high = higher_is_better(name, stated.get(name))
            columns.append(["highest" if is_high else "lowest", *(_best(curve, is_high) for curve in curves)])
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def _best(curve: dict[int, float], is_high: bool) -> str:
    steps = [step for step in curve if not math.isnan(curve[step])]
    step = (max if is_high else min)(steps, key=curve.__getitem__, default=None)
    return "-" if step is None else f"{curve[step]:.4g} at {step}"


def _draw(runs: list[Run], labels: list[str], output: Path) -> None:
    import_extra("matplotlib", "rawloop plot")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names, lines = _figures(runs), {}
    rows, legend_lines = math.ceil(len(names) / 4), sum(label.count("\n") + 1 for label in labels)
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # a $ or a \ in a setting is text
        figure = Figure((16, 3 * rows + 0.25 * legend_lines), layout="constrained")
        for place, name in enumerate(names, 1):
            panel = figure.add_subplot(rows, min(len(names), 4), place, title=name, xlabel="step")
            panel.grid(alpha=0.3)
            for at, run in enumerate(runs):
                if points := run.curves.get(name):
                    style = f"C{at % 10}" + ("-", "--", ":")[at // 10 % 3] + ("o" if len(points) < 20 else "")
                    (lines[at],) = panel.plot([*points], [*points.values()], style)
        figure.legend([lines[at] for at in range(len(runs))], labels, loc="outside lower center", frameon=False)
        try:
            figure.savefig(output, dpi=120)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot write {output}: {getattr(error, 'strerror', None) or error}.") from None


def _figures(runs: list[Run]) -> list[str]:
    """Return the name of every logged figure, the results first."""
    return sorted(dict.fromkeys(name for run in runs for name in run.curves), key=_is_result, reverse=True)


def _is_result(name: str) -> bool:
    return name in ("loss", "reward") or name.startswith("eval_")


def _as_text(value: Any) -> str:
    """Spell out whatever would steer a terminal or break a line of the table."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
