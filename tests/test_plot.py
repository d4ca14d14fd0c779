import json
import re
from pathlib import Path

import pytest
import yaml
from releases import RELEASED

from rawloop import UsageError
from rawloop.command.plot import plot_runs

pytest.importorskip("matplotlib")


def stored(name, lines, **settings):
    Path(name).mkdir()
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 9, "lo')
    if settings:
        Path(name, "run.yaml").write_text(yaml.safe_dump(settings | {"output_dir": name}))
    return Path(name)


@pytest.fixture
def plot(tmp_path, monkeypatch, capsys):
    """Return the table's cells, the legend's labels and each panel's lines, without the cost of rendering them."""
    monkeypatch.chdir(tmp_path)
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))

    def call(*runs):
        plot_runs([*runs], None)
        table = [re.split("  +", line) for line in capsys.readouterr().out.splitlines()]
        panels = {panel.get_title(): [[*line.get_ydata()] for line in panel.lines] for panel in figures[-1].axes}
        return table, [text.get_text() for text in figures[-1].legends[0].texts], panels

    return call


def evaluated(*losses):
    return [{"step": at, "eval_loss": loss, "eval_f1": 1 / loss} for at, loss in enumerate(losses, 1)]


def test_runs_are_told_apart_by_the_settings_that_differ(plot):
    trained = [{"step": 1, "loss": 3.0, "rows": 8, "note": "text"}, {"step": 3, "loss": 1.0, "mine": 7}]
    first = stored("a", trained + evaluated(float("nan"), 2, 4), learning_rate=1e-4, seed=1, only_here=3)
    second = stored("b", trained[:1] + evaluated(5), learning_rate=0.01, seed=1)
    table, labels, panels = plot(first, second)
    assert table == [
        ["run", "learning_rate", "step", "loss", "eval_loss", "lowest", "eval_f1", "highest"],
        ["a", "0.0001", "3", "1", "4", "2 at 2", "0.25", "0.5 at 2"],
        ["b", "0.01", "1", "3", "5", "5 at 1", "0.2", "0.2 at 1"],
    ]
    assert labels == ["learning_rate 0.0001", "learning_rate 0.01"]
    assert [*panels] == ["loss", "eval_loss", "eval_f1", "rows", "mine"]
    assert (panels["loss"], panels["rows"], panels["mine"]) == ([[3, 1], [3]], [[8], [8]], [[7]])


def test_a_mix_shows_the_entry_that_differs_and_a_run_says_which_end_is_best(plot):
    ranked = {"metric_for_best_model": "eval_f1", "greater_is_better": False}
    mixes = ({"chats": {"data_path": "c", "weight": weight}} for weight in (1, 3))
    runs = [stored(name, evaluated(2, 4), datasets=mix, **ranked) for name, mix in zip("ab", mixes, strict=True)]
    table, labels, _ = plot(*runs)
    assert labels == ["datasets.chats.weight 1", "datasets.chats.weight 3"]
    assert (table[0][-1], table[1][-1]) == ("lowest", "0.25 at 2")


def test_runs_that_no_setting_tells_apart_go_by_their_folders(plot):
    runs = [stored("a", evaluated(2), seed=1), stored("b", evaluated(2), seed=1), stored("c", evaluated(2))]
    assert plot(*runs)[1] == ["a", "b", "c"] and plot(runs[0] / "metrics.jsonl")[1] == ["a/metrics.jsonl"]
    with pytest.raises(UsageError, match=r"has no metrics\.jsonl"):
        plot(Path())


def test_the_runs_of_every_release_are_compared(plot):
    runs = sorted(RELEASED.glob("*/stopped/*"))
    table, labels, panels = plot(*runs)
    assert [row[0] for row in table[1:]] == [*map(str, runs)] and {"optim", "lora_r"} < {*table[0]}
    assert len(set(labels)) == len(panels["loss"]) == len(runs)


def test_users_text_stays_text_and_no_picture_is_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lines = [{"step": 1, "eval_$\\y$\x1b/loss": 1.0}]
    runs = [stored(r"_a$\x$", lines, text_format="$\\x$\n\x1b[2J\u202e"), stored("b", lines, text_format="")]
    written = [plot_runs(some, None) for some in (runs, runs[:1])]  # as mathematics, \x would be an error
    assert [path.name for path in written] == ["curves.png", "curves-2.png"]
    assert written[0].read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert r"$\x$\n\x1b[2J\u202e" in printed and printed.replace("\n", "").isprintable()
