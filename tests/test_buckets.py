"""What the XLA recipe does without torch_xla."""

from importlib import metadata

import numpy as np
import pytest
import torch
from launch import XLA, train

from rawloop import UsageError, xla
from rawloop.models.xla_buckets import cut_into_buckets
from rawloop.recipes.xla_finetune import parse_args


@pytest.mark.parametrize("seed", range(20))
def test_each_row_lands_once_in_its_smallest_bucket(seed):
    random = np.random.RandomState(seed)
    lengths, (max_rows, devices) = random.randint(1, 65, random.randint(1, 50)), random.randint(1, 6, 2)
    pieces = cut_into_buckets(range(len(lengths)), lengths, buckets=[16, 32, 64], max_rows=max_rows, devices=devices)
    assert sorted(row for rows, _ in pieces for row in rows) == [*range(len(lengths))]
    (height,) = {height for _, (height, _) in pieces}
    assert height % devices == 0 and height <= max_rows * devices
    assert all(width == 16 or width // 2 < lengths[rows].max() <= width for rows, (_, width) in pieces)


@pytest.mark.parametrize("installed", [None, "1.13.0"])
def test_a_missing_or_mismatched_torch_xla_gets_the_install_command(installed, monkeypatch, tmp_path):
    if installed:
        (tmp_path / "torch_xla-1.13.0.dist-info").mkdir()
        (tmp_path / "torch_xla-1.13.0.dist-info/METADATA").write_text("Name: torch_xla\nVersion: 1.13.0\n")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert [found.version for found in metadata.distributions()] == ([installed] if installed else [])
    with pytest.raises(UsageError, match=r"pip install torch==2\.9\.0 torch_xla==2\.9\.0"):
        xla.xla_setup()


def test_help_lists_the_flags_of_the_task():
    assert "--spans_column" in train(XLA, {"task": "toxic-token-classification", "help": []})


@pytest.mark.parametrize("spelling", [["--config"], ["--config-path"], []])
def test_a_file_chooses_the_objective_however_it_is_named(spelling, tmp_path):
    (tmp_path / "run.yaml").write_text("objective: tag_tokens\nspan_threshold: 0.25\n")
    args = parse_args(["--length_buckets", "8", "16", "--fsdp", *spelling, str(tmp_path / "run.yaml")])
    assert (args.objective, args.span_threshold, args.length_buckets) == ("tag_tokens", 0.25, (8, 16))


def test_the_guarded_step_is_adamw_or_nothing():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
    theirs.load_state_dict(ours.state_dict())
    guarded, plain = (torch.optim.AdamW(layer.parameters(), lr=0.1, weight_decay=0.1) for layer in (ours, theirs))
    ours(torch.ones(4)).sum().backward()
    xla.allocate_state(guarded)
    for finite in (True, False, True, True):
        inputs = torch.randn(5, 4) / finite
        ours(inputs).square().sum().backward()
        xla.step_if(torch.tensor(finite), guarded, torch.tensor(0.1))
        if finite:
            theirs(inputs).square().sum().backward()
            plain.step()
            plain.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(guarded.state_dict()["state"], plain.state_dict()["state"])
