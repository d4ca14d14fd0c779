import json
from pathlib import Path

import pytest

from rawloop import UsageError
from rawloop.command.plot import plot_runs, read_curves

pytest.importorskip("matplotlib")


def test_each_run_is_a_line_in_each_of_its_panels_and_no_picture_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [
        {"step": 1, "loss": 3.0, "learning_rate": 0.1, "rows": 8},
        {"step": 2, "loss": 2.0},
        {"step": 2, "eval_loss": 2.5},
    ]
    for name, some in ((r"_a$\x$", lines), ("b", lines[:1])):
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in some) + '{"step": 3, "lo')
    assert read_curves(Path(r"_a$\x$")) == {"loss": {1: 3.0, 2: 2.0}, "learning_rate": {1: 0.1}, "eval_loss": {2: 2.5}}
    written = [plot_runs([Path(r"_a$\x$"), Path("b")], None) for _ in range(2)]
    assert [path.name for path in written] == ["curves.png", "curves-2.png"] and written[0].read_bytes()[
        :4
    ] == b"\x89PNG"
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    plot_runs([Path(r"_a$\x$"), Path("b")], None)
    drawn = {panel.get_title(): [list(line.get_ydata()) for line in panel.lines] for panel in figures[0].axes}
    assert drawn == {"loss": [[3.0, 2.0], [3.0]], "eval_loss": [[2.5]], "learning_rate": [[0.1], [0.1]]}
    with pytest.raises(UsageError, match=r"has no metrics\.jsonl"):
        read_curves(tmp_path)
