"""A flag that is given is honoured or refused, and a run's own file still repeats the run."""

import dataclasses

import pytest
import torch
import yaml

import rawloop as rl
from rawloop import run
from rawloop.recipes import causal_lm, dpo, grpo, reward_model

pytest.importorskip("peft")
LORA = ["--model_name_or_path=base", "--data_path=rows", "--lora_r=4"]


@pytest.mark.parametrize("rate", ["0.5", "0.05"])
@pytest.mark.parametrize(
    ("recipe", "more"), [(dpo, []), (grpo, []), (reward_model, []), (causal_lm, ["--disable_dropout"])]
)
def test_lora_dropout_is_refused_while_dropout_is_off(recipe, more, rate, tmp_path):
    (file := tmp_path / "own.yaml").write_text(f"lora_dropout: {rate}")
    for given in (f"--lora_dropout={rate}", f"--config={file}"):
        with pytest.raises(rl.UsageError, match=r"--lora_dropout has no effect.*--disable_dropout false"):
            run.parse_settings(recipe.Args, [*LORA, *more, given])
    for harmless in ([], ["--lora_dropout=0"]):
        assert run.parse_settings(recipe.Args, [*LORA, *more, *harmless]).disable_dropout


def test_with_dropout_on_it_is_honoured():
    args = run.parse_settings(dpo.Args, [*LORA, "--lora_dropout=0.5", "--disable_dropout=false"])
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    run.add_lora(model, args, torch.device("cpu"), torch.float32)
    run.apply_model_flags(model, args)
    assert [layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)] == [0.5]


@pytest.mark.parametrize(
    ("name", "rate", "repeats"), [("run", 0.05, 1), ("run", 0.5, 1), ("copy", 0.05, 1), ("copy", 0.5, 0)]
)
def test_a_runs_own_file_repeats_it_but_an_edited_copy_is_checked(name, rate, repeats, tmp_path):
    args = dataclasses.replace(run.parse_settings(dpo.Args, LORA), lora_dropout=rate, learning_rate=1e-5)
    (file := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(dataclasses.asdict(args)))
    if repeats:
        assert run.parse_settings(dpo.Args, [str(file)]) == args
    with pytest.raises(rl.UsageError, match="--lora_dropout has no effect"):
        run.parse_settings(dpo.Args, [f"--config={file}", *["--lora_dropout=0.05"] * repeats])


def test_a_default_that_an_adapter_would_overrule_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    with pytest.raises(rl.UsageError, match=r"--lora_alpha has no effect.*its own: 8"):
        run.parse_settings(causal_lm.Args, [*LORA, f"--model_name_or_path={tmp_path}", "--lora_alpha=32"])


@pytest.mark.parametrize(("other", "named"), [("--mixed_precision=fp16", "fp16"), ("--optim=muon", "Muon")])
def test_what_cannot_run_on_the_host_is_refused_with_offloading(other, named):
    run.parse_settings(causal_lm.Args, ["--fsdp", other])
    with pytest.raises(rl.UsageError, match=f"--cpu_offload cannot .*{named}"):
        run.parse_settings(causal_lm.Args, ["--fsdp", other, "--cpu_offload"])
