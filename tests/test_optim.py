import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

from rawloop import (
    UsageError,
    autocast_dtype,
    clip_gradients,
    decay_param_groups,
    load_checkpoint,
    save_checkpoint,
    set_lr,
    warmup_schedule,
)
from rawloop.precision import has_bf16


def homemade_model():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 4), "body": nn.Linear(4, 4), "head": nn.Linear(4, 5, bias=False)})
    model.gain = nn.Parameter(torch.ones(4))
    model.frozen = nn.Parameter(torch.ones(2, 2), requires_grad=False)
    model.head.weight = model.embed.weight
    return model


def test_only_matrices_decay_and_a_tied_one_decays_once():
    model = homemade_model()
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.SGD(decay_param_groups(model, 0.5), lr=0.1)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, parameter in model.named_parameters():
        factor = 0.95 if name in ("embed.weight", "body.weight") else 1.0
        torch.testing.assert_close(parameter.detach(), before[name] * factor)


def test_rate_scales_follow_any_name_of_a_tied_weight():
    model = homemade_model()
    optimizer = torch.optim.SGD(decay_param_groups(model, 0.0, lr_scales={"head.*": 0.1, "body.bias": 3}))
    set_lr(optimizer, 2.0)
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    assert [rates[p] for p in (model.embed.weight, model.body.bias, model.body.weight, model.gain)] == [0.2, 6, 2, 2]
    with pytest.raises(UsageError, match="haed"):
        decay_param_groups(model, 0.0, lr_scales={"haed.*": 0.1})


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant", "constant_with_warmup"])
@pytest.mark.parametrize("warmup", [0, 1, 7, 20, 30])
def test_schedules_equal_those_of_transformers(kind, warmup):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.3)
    reference = transformers.get_scheduler(kind, optimizer, num_warmup_steps=warmup, num_training_steps=20)
    for step in range(20):
        rate = warmup_schedule(step, peak=0.3, warmup=warmup, total=20, kind=kind)
        assert rate == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def test_schedule_refuses_a_ratio_and_an_unknown_kind():
    with pytest.raises(UsageError, match="counts of steps"):
        warmup_schedule(0, peak=1, warmup=0.1, total=10)
    with pytest.raises(UsageError, match="Did you mean cosine"):
        warmup_schedule(0, peak=1, warmup=0, total=10, kind="cosin")


@pytest.mark.parametrize("limit", [0, 1.0, 1e6])
def test_clipping_matches_float64_even_on_a_large_matrix(limit):
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.empty(shape)) for shape in [(16000, 512), (7,), ()]]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    before = parameters[1].grad.clone()
    exact = float(sum(parameter.grad.double().square().sum() for parameter in parameters) ** 0.5)
    assert float(clip_gradients(parameters, limit)) == pytest.approx(exact, rel=1e-6)
    torch.testing.assert_close(parameters[1].grad, before * (1 / exact if limit == 1 else 1))


def test_auto_precision_follows_the_hardware():
    cpu = torch.device("cpu")
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as file:
            assert has_bf16(cpu) == ("avx512_bf16" in file.read())
    assert autocast_dtype("auto", cpu) == (torch.bfloat16 if has_bf16(cpu) else torch.float32)
    with pytest.raises(UsageError, match="fp16 or no"):
        autocast_dtype("bf16", torch.device("mps"))


def test_importing_rawloop_loads_neither_transformers_nor_an_extra():
    heavy = "{'transformers', 'datasets', 'wandb', 'tensorboard', 'bitsandbytes', 'sacrebleu'}"
    code = f"import sys, rawloop; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("given", "main", "expected"),
    [
        ([{}, {"lr": 0.01}, {"lr": 0.5}], 0.1, [2, 0.2, 10]),
        ([{"lr": 0.4}, {"lr": 0.1}, {"lr": 0.0}], 1e-3, [2, 0.5, 0]),  # no group has the optimizer's own rate
        ([{"lr": 0.4}, {"lr": 0.4}], 1e-3, [2, 2]),
        ([{"lr_scale": 1.0}, {"lr_scale": 1.0, "lr": 0.05}, {"lr_scale": 0.1, "lr": 0.01}], 0.1, [2, 1, 0.2]),
    ],
)
def test_set_lr_keeps_the_proportions_that_groups_were_given(given, main, expected, tmp_path):
    def build():
        model = nn.ParameterList(torch.zeros(1) for _ in given)
        return model, torch.optim.SGD([{"params": [p], **group} for p, group in zip(model, given, strict=True)], main)

    (model, optimizer), (other_model, resumed) = build(), build()
    set_lr(optimizer, 0.0)  # as a warmup begins
    save_checkpoint(tmp_path, 1, model, optimizer)
    load_checkpoint(tmp_path, other_model, resumed)
    for each in (optimizer, resumed):
        set_lr(each, 2.0)
        assert [group["lr"] for group in each.param_groups] == pytest.approx(expected)


def test_a_groups_rate_beside_a_main_rate_of_zero_is_refused():
    groups = [{"params": [nn.Parameter(torch.zeros(1))], **group} for group in ({}, {"lr": 0.1})]
    with pytest.raises(UsageError, match="give that group an lr_scale"):
        set_lr(torch.optim.SGD(groups, lr=0.0), 1.0)
