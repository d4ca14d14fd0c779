"""Run folders that a release wrote. They are never regenerated: every later release must continue them."""

import json
import shutil

import pytest
import torch
from launch import CAUSAL_LM, LOMO, ROOT, logged, refused, train, weights
from safetensors.torch import load_file


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "stored")


@pytest.mark.parametrize(("name", "script"), [("adamw", CAUSAL_LM), ("adalomo", LOMO)])
def test_a_format_1_run_continues_to_the_end_that_it_had_then(name, script, stored):
    output = train(script, {"config": f"{name}/run.yaml", "stop_after_step": "none"}, cwd=stored)
    assert "after step 2" in output and [step for step, _ in logged(stored / name, "loss")] == [1, 2, 3, 4]
    expected = load_file(stored / f"{name}-after-step-4.safetensors")
    torch.testing.assert_close(weights(stored / name / "model"), expected, atol=2e-5, rtol=0)


def test_a_newer_format_is_refused_and_left_alone(stored):
    manifest = stored / "adamw/checkpoint-2/rawloop.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "has format 99" in refused(CAUSAL_LM, {"config": "adamw/run.yaml", "stop_after_step": "none"}, cwd=stored)
    assert (stored / "adamw/checkpoint-2/state.safetensors").exists() and len(logged(stored / "adamw", "loss")) == 2
