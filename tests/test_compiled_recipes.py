"""Whole runs with `--torch_compile`: the same update as without it, the same bits when resumed, and never a crash."""

import os

import pytest
import torch
from edits import edited, prelude
from launch import DPO, assert_same_run, logged, refused, train
from sixteen_bits import RECIPES, case, exported

from rawloop import compiler
from rawloop.recipes.causal_lm import Args
from rawloop.run import parse_settings
from rawloop.run.compiling import choose_compiling, compiles_layers

# Making kernels takes most of a minute for each recipe, so most tests only trace. `pytest -m sweep` makes them all.
TRACED = prelude(
    "import torch._inductor; torch._inductor.compile = lambda graph, inputs, options: "
    "torch._dynamo.lookup_backend('aot_eager_decomp_partition')(graph, inputs)"
)
COMPILED = [name for name in RECIPES if name not in ("minimal_lm", "lomo_finetune")]
IN_CI = ("distill", "dpo", "classify", "vision_language", "video_diffusion")


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # or most of the time goes in probing for vector instructions
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)


def assert_same_update(script, flags, folder, ranks=1):
    flags = flags | {"disable_dropout": True, "optim": "sgd", "learning_rate": 0.05}
    output = train(script, flags | {"torch_compile": True}, ranks)
    assert "Compiling" not in train(script, flags | {"output_dir": folder / "eager"}, ranks)
    for metric in ("loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(*(logged(folder / run, metric) for run in ("run", "eager")), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(*(exported(folder / run / "model") for run in ("run", "eager")), rtol=1e-3, atol=2e-5)
    return output


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_CI)
def test_traced_layers_and_losses_give_the_eager_update(name, tmp_path):
    script, flags = case(name, "bf16", "no", False, tmp_path)
    output = assert_same_update(edited(script, tmp_path, TRACED), flags, tmp_path)
    assert "Could not" not in output and "with gradients" in output
    assert name != "distill" or "Compiling MixtralDecoderLayer without gradients" in output  # the teacher
    assert name != "vision_language" or "Compiling CLIPEncoderLayer" in output


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_ranks_with_lora_and_checkpointing(fsdp, tmp_path):
    script, flags = case("causal_lm", "bf16", "no", True, tmp_path)
    flags |= {"fsdp": fsdp, "gradient_checkpointing": True, "global_batch_size": 3, "per_device_train_batch_size": 1}
    output = assert_same_update(edited(script, tmp_path, TRACED), flags, tmp_path, ranks=2)
    assert "Could not" not in output and output.count("DecoderLayer with gradients") == 1


@pytest.mark.slow
def test_grpos_reference_with_lora_is_the_starting_model_in_compiled_layers_too(tmp_path):
    script, flags = case("grpo", "bf16", "no", True, tmp_path)
    output = assert_same_update(edited(script, tmp_path, TRACED), flags | {"beta": 0.5}, tmp_path)
    assert "Could not" not in output and "DecoderLayer without gradients" in output
    compiled, eager = (logged(tmp_path / run, "kl") for run in ("run", "eager"))
    torch.testing.assert_close(compiled, eager, rtol=1e-2, atol=1e-7)
    assert compiled[-1][1] > 1e-7 > compiled[0][1]


@pytest.mark.sweep
@pytest.mark.parametrize("name", COMPILED)
def test_every_recipes_kernels_give_the_eager_update(name, tmp_path):
    output = assert_same_update(*case(name, "bf16", "no", False, tmp_path), tmp_path)
    assert "Could not" not in output and "with gradients" in output


@pytest.mark.slow
def test_a_compiled_run_with_dropout_resumes_to_the_same_bits_from_the_compilers_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWLOOP_CACHE", str(tmp_path / "cache"))
    script, flags = case("causal_lm", "bf16", "bf16", True, tmp_path)
    flags |= {"torch_compile": True, "eval_fraction": 0, "lora_dropout": 0.3}
    assert "Could not" not in train(script, flags | {"stop_after_step": 1})
    kernels = {*tmp_path.glob("cache/compiled/**/*.so")}
    train(script, flags)
    assert kernels and kernels == {*tmp_path.glob("cache/compiled/**/*.so")}
    train(script, flags | {"output_dir": tmp_path / "unbroken"})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_without_a_c_compiler_the_run_says_so_once_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWLOOP_CACHE", str(tmp_path / "cache"))
    script, flags = case("causal_lm", "bf16", "no", False, tmp_path)
    missing = prelude("import torch._inductor.config as config; config.cpp.cxx = ('no-such-compiler',)")
    output = assert_same_update(edited(script, tmp_path, missing), flags, tmp_path)
    assert output.count("Could not compile") == 1 and "Traceback" not in output


@pytest.mark.parametrize(
    ("words", "has_gpu", "steps", "expected"),
    [
        ("", True, 1000, True),
        ("--torch_compile auto", True, 10, False),
        ("--per_device_train_batch_size 1", True, 40, True),
        ("", False, 1000, False),
        ("--torch_compile", False, 1, True),
        ("--torch_compile false", True, 1000, False),
    ],
)
def test_auto_compiles_a_long_run_on_a_gpu(words, has_gpu, steps, expected, monkeypatch):
    args = parse_settings(Args, words.split())
    monkeypatch.setattr(compiler, "_choice", None)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "mine")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    choose_compiling(args, steps, 8)
    assert compiles_layers(args) == compiler.compiles_on(torch.device("cuda")) == expected
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == "mine"


def test_an_explicit_reference_stays_in_16_bits_and_is_not_wrapped(tmp_path):
    script, flags = case("dpo", "bf16", "bf16", False, tmp_path)
    show = """
replicate = rl.replicate
def shown(net, *args, **options):
    result = replicate(net, *args, **options)
    rl.say(f"{type(result).__name__} in {net.model.lm_head.weight.dtype}")
    return result
rl.replicate = shown"""
    flags |= {"ref_model_name_or_path": flags["model_name_or_path"]}
    output = train(edited(DPO, tmp_path, prelude(show)), flags, ranks=2)
    assert "Loss in torch.bfloat16" in output and "DistributedDataParallel in torch.float32" in output
    assert logged(tmp_path / "run", "loss")[0][1] == pytest.approx(0.6931, abs=0.02)
    assert "without --gradient_checkpointing" in refused(script, flags | {"activation_offloading": True})
