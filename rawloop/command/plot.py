"""`rawloop plot`: the curves of one or more runs, from their metrics.jsonl."""

import json
from contextlib import suppress
from itertools import count
from pathlib import Path

from rawloop.data.files import read_lines
from rawloop.errors import UsageError, import_extra

TRAINING_CURVES = ("loss", "reward", "learning_rate")
Curves = dict[str, dict[int, float]]  # for each metric, its value by step


def read_curves(run: Path) -> Curves:
    """Return the loss, any reward, every evaluation metric and the rate. A line that a kill tore is passed over."""
    path = run if run.is_file() else run / "metrics.jsonl"
    if not path.is_file():
        raise UsageError(f"{run} is not a run's folder: it has no metrics.jsonl.")
    curves: Curves = {}
    for text in read_lines(path):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            for name, value in (line := json.loads(text)).items():
                if name in TRAINING_CURVES or name.startswith("eval_"):
                    step, number = int(line["step"]), float(value)
                    curves.setdefault(name, {})[step] = number
    if not curves:
        raise UsageError(f"{path} has no metrics yet.")
    return curves


def plot_runs(runs: list[Path], output: Path | None) -> Path:
    """Draw a panel for each metric and a line for each run, and return the picture's path."""
    import_extra("matplotlib", "rawloop plot")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    curves = {str(run): read_curves(run.expanduser()) for run in runs}
    names = sorted(
        {name for run in curves.values() for name in run}, key=lambda n: (n == "learning_rate", n[:5] == "eval_", n)
    )
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    with rc_context({"text.parse_math": False}):  # a $ in a run's name is text
        figure = Figure((4.2 * columns, 3 * rows + 0.3 * len(curves)), layout="constrained")
        lines = {}
        for place, name in enumerate(names, 1):
            panel = figure.add_subplot(rows, columns, place, title=name, xlabel="step")
            panel.grid(alpha=0.3)
            for number, (label, run) in enumerate(curves.items()):
                if points := run.get(name):
                    marker = "o" if len(points) < 20 else ""
                    (lines[label],) = panel.plot([*points], [*points.values()], color=f"C{number}", marker=marker)
        figure.legend([*lines.values()], [*lines], loc="outside lower center", frameon=False)
        numbered = (Path(f"curves{f'-{number}' * (number > 1)}.png") for number in count(1))
        output = output.expanduser() if output else next(path for path in numbered if not path.exists())
        try:
            figure.savefig(output, dpi=120)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot write {output}: {getattr(error, 'strerror', None) or error}.") from None
    return output
