"""Every torch.distributed recipe on CUDA, against the same run on the CPU. Other tests never see a GPU.

With RAWLOOP_TEST_DEVICE=cpu the CPU plays two GPUs, which tries these tests themselves.
"""

import os
import shutil
import sys
from functools import cache

import pytest
import torch
import transformers
from edits import after, before, edited
from family_cases import HYBRIDS
from launch import (
    CAUSAL_LM,
    GRPO,
    MINIMAL_LM,
    as_argv,
    logged,
    run,
    torchrun_command,
    train,
    weights,
)
from recipe_cases import RECIPES, exact_flags, recipe
from rounding import assert_rounds_without_bias
from sixteen_bits import RECIPES as STORED_IN_16_BITS
from sixteen_bits import case, train_resume_and_export
from text_cases import CASES
from tiny import tiny_config

from rawloop import pack_continuations, vocab_loss
from rawloop.attention import attend_by_row
from rawloop.text import Sampler, use_row_attention

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
DEVICE = os.environ.get("RAWLOOP_TEST_DEVICE", "cuda")


def gpu_env():
    if DEVICE == "cpu":
        return dict(os.environ)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["RAWLOOP_TEST_GPUS"], "NCCL_SOCKET_IFNAME": "lo"}
    return {name: value for name, value in env.items() if (name, value) != ("CUDA_VISIBLE_DEVICES", "all")}


@cache
def gpus():
    if DEVICE == "cpu":
        return 2
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(run(count, env=gpu_env()).split()[-1]) if torch.version.cuda else 0


def on_gpu(script, flags, ranks=1):
    """Never forked, because a library may already have asked CUDA for devices in the server that tests fork from."""
    if gpus() < ranks:
        pytest.skip(f"needs {ranks} GPU(s)")
    command = torchrun_command(script, flags, ranks) if ranks > 1 else [sys.executable, script, *as_argv(flags)]
    output = run(command, env=gpu_env())
    assert f"{ranks} x {DEVICE}" in output or script == MINIMAL_LM
    return output


def call_on_gpu(function):
    return run([sys.executable, "-c", f"import test_gpu; test_gpu.{function.__name__}()"], env=gpu_env())


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not gpus():
        pytest.skip("needs a GPU")


# .ci/gpu takes the tests in this order until its time is up, so those that say most come first.


def compare_flash_with_the_cpu():
    batch = pack_continuations([[1] * 70, [1] * 3], [[[2] * 50, [3] * 3], [[4] * 200]], [0, 1]).tree.tokens
    inputs = [torch.randn(1, heads, len(batch.input_ids), 64).bfloat16() for heads in (4, 2, 2)]
    for causal, window in ((True, None), (True, 16), (False, None)):
        results = []
        for device, dtype in (("cpu", torch.float32), (DEVICE, torch.bfloat16)):
            tensors, layout = [one.to(device, dtype).requires_grad_() for one in inputs], batch.to(device).layout
            output = attend_by_row(*tensors, layout, causal=causal, window=window)
            results.append(
                [one.float().cpu() for one in (output, *torch.autograd.grad(output.square().sum(), tensors))]
            )
        torch.testing.assert_close(*results, atol=0.15, rtol=0.05)
        assert bool(layout.masks) == (layout.kernel is None)
    # With dropout the output is linear in the values, so their gradient shows whether both passes drew the same mask.
    output = attend_by_row(*tensors, layout, causal=False, dropout=0.5).float()
    (grad,) = torch.autograd.grad(output.square().sum() / 2, tensors[2])
    torch.testing.assert_close((grad.float() * tensors[2]).sum(), output.square().sum(), rtol=0.02, atol=0)
    print("row by row" if layout.masks else "flash")


def test_the_flash_kernel_gives_the_cpus_attention_and_gradients():
    if "row by row" in call_on_gpu(compare_flash_with_the_cpu):
        pytest.skip("no flash kernel for this torch and GPU; the row-by-row path was right")


def compare_replayed_replies_with_plain_forwards():
    """The weights change between two samplers. Prompts end on both sides of a page's end."""
    prompts, seeds = [[5, 6, 7] * 84, [8, 9] * 130, [4]], [[0], [1], [2]]
    for family, options in {"mistral": {"sliding_window": 40}, "qwen3_5_text": HYBRIDS["qwen3_5_text"]}.items():
        config = tiny_config(family, **options, num_key_value_heads=1, max_position_embeddings=512)
        model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
        assert use_row_attention(model)
        for dtype in (torch.float32, torch.float16, torch.float16):
            sampler = Sampler(model, prompts, seeds, count=8, max_new_tokens=24)
            with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
                replies = sampler.run(at_least=24)
            assert len(replies) == 24 and (DEVICE == "cpu" or sampler.decoder.graphs.recorded)
            for reply in replies[::5]:
                logits = model(torch.tensor([reply.context + reply.tokens], device=DEVICE)).logits[0]
                expected = logits[len(reply.context) - 1 : -1].log_softmax(-1)[range(len(reply.tokens)), reply.tokens]
                assert reply.logprobs == pytest.approx(expected.tolist(), abs=0.03)
            assert not sampler.run()
            for weight in model.parameters():
                weight.data.add_(torch.randn_like(weight), alpha=0.03)


def test_replayed_replies_have_the_probabilities_of_plain_forwards():
    output = call_on_gpu(compare_replayed_replies_with_plain_forwards)
    assert "cannot be replayed" not in output
    assert "cannot read pages" not in output or torch.__version__ < "2.12"


def check_16_bit_arithmetic():
    for dtype in (torch.bfloat16, torch.float16):
        assert_rounds_without_bias(dtype, DEVICE)
    # Each slice's share of the head's gradient passes fp16's largest number.
    weight, hidden = torch.zeros(8, 8, device=DEVICE, requires_grad=True), torch.full((512, 8), 500.0, device=DEVICE)
    with torch.autocast(DEVICE, torch.float16):
        loss = vocab_loss(hidden, weight, hidden.new_zeros(512, dtype=torch.long), chunk_rows=256)
    (loss / 512).backward()
    torch.testing.assert_close(weight.grad[:, 0].cpu(), torch.tensor([-437.5, *[62.5] * 7]))


def test_lomos_rounding_and_the_heads_fp16_gradient():
    call_on_gpu(check_16_bit_arithmetic)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("causal_lm", {"gradient_checkpointing": True, "activation_offloading": True}),
        ("causal_lm", {"lora_r": 4, "fsdp": True}),
        *((name, {}) for name in ("mbart_translate", "classify", "dpo", "distill", "mixture", "vision_language")),
    ],
    ids=str,
)
def test_compiled_runs_stay_near_eager_ones(name, changes, tmp_path):
    script, flags = case(name, "bf16", "auto", "lora_r" in changes, tmp_path)
    flags |= changes | {"disable_dropout": True, "optim": "sgd"}
    on_gpu(script, flags | {"output_dir": tmp_path / "eager"})
    output = on_gpu(script, flags | {"torch_compile": True})
    assert "with gradients" in output and "Could not compile" not in output
    for metric in ("loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(*(logged(tmp_path / name, metric) for name in ("run", "eager")), rtol=0.05, atol=0)


@pytest.mark.parametrize("name", STORED_IN_16_BITS)
def test_the_defaults_on_a_model_stored_in_bf16(name, tmp_path):
    train_resume_and_export(on_gpu, name, "bf16", "auto", name not in ("minimal_lm", "director", "mixture"), tmp_path)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, True), (2, False), (1, True)])
def test_a_stopped_and_resumed_run_equals_the_cpus(name, ranks, fsdp, translate_flags, tmp_path):
    script, flags = recipe(name, translate_flags, tmp_path)
    flags |= exact_flags(script)
    on_gpu(script, flags | {"fsdp": fsdp, "stop_after_step": 2}, ranks)
    on_gpu(script, flags | {"fsdp": fsdp}, ranks)
    train(script, flags | {"output_dir": tmp_path / "cpu"})
    for metric in ("loss", "grad_norm", "eval_loss"):  # convolutions use TF32 on a GPU
        torch.testing.assert_close(
            logged(tmp_path / "run", metric), logged(tmp_path / "cpu", metric), rtol=1e-2, atol=0
        )
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(tmp_path / "cpu/model"), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bits_stay_near_fp32(name, precision, translate_flags, tmp_path):
    script, flags = recipe(name, translate_flags, tmp_path)
    flags |= {"disable_dropout": True, "learning_rate": 1e-4, "gradient_checkpointing": True, "max_steps": 8}
    on_gpu(script, flags | {"output_dir": tmp_path / "full"})
    on_gpu(script, flags | {"mixed_precision": None, precision: True})
    torch.testing.assert_close(logged(tmp_path / "run", "loss"), logged(tmp_path / "full", "loss"), rtol=0.1, atol=0)
    assert not logged(tmp_path / "run", "skipped")[-1][1]


@pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA can say when the host waits")
@pytest.mark.parametrize("name", ["mbart_translate", *CASES])
def test_a_step_waits_for_the_gpu_only_where_it_says_so(name, translate_flags, tmp_path):
    script, flags = recipe(name, translate_flags, tmp_path)
    strict, lax = (f"torch.cuda.set_sync_debug_mode({mode} * (step > 0))" for mode in (2, 0))
    modes = (
        before("seed_step", strict),
        before("alarms.bool", lax),
        after("alarms.bool", strict),
        before("plan.logs_at", lax),
    )
    on_gpu(edited(script, tmp_path, *modes), flags | {"dataloader_num_workers": 1})
    assert len(logged(tmp_path / "run", "loss")) == 4


def test_8_bit_adam_resumes(translate_flags, tmp_path):
    pytest.importorskip("bitsandbytes")
    _, flags = recipe("causal_lm", translate_flags, tmp_path)
    flags |= {"optim": "adamw_8bit", "save_steps": 2}
    on_gpu(CAUSAL_LM, flags)
    shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "again/checkpoint-2")
    on_gpu(CAUSAL_LM, flags | {"output_dir": tmp_path / "again"})
    torch.testing.assert_close(weights(tmp_path / "again/model"), weights(tmp_path / "run/model"), rtol=0, atol=2e-3)


def test_torchrun_trains_on_the_gpu(translate_flags, tmp_path):
    assert f"1 x {DEVICE}" in run(torchrun_command(*recipe("causal_lm", translate_flags, tmp_path)), env=gpu_env())


@pytest.mark.parametrize(
    "changes", [{}, {"fsdp": True}, {"fsdp": True, "cpu_offload": True}, {"load_in_4bit": True}], ids=str
)
def test_lora_learns_in_bf16(changes, translate_flags, tmp_path):
    for package in ("peft", *["bitsandbytes"] * ("load_in_4bit" in changes)):
        pytest.importorskip(package)
    _, flags = recipe("causal_lm", translate_flags, tmp_path)
    on_gpu(CAUSAL_LM, flags | changes | {"lora_r": 4, "mixed_precision": "bf16", "eval_on_start": True, "max_steps": 8})
    (_, before), (_, after) = logged(tmp_path / "run", "eval_loss")
    assert after < before and weights(tmp_path / "run/model").keys() == weights(tmp_path / "start").keys()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_grpo_raises_its_reward(precision, tmp_path):
    on_gpu(GRPO, {"mixed_precision": precision, "max_steps": 40, "output_dir": tmp_path})
    rewards = [reward for _, reward in logged(tmp_path, "reward")]
    assert rewards[-1] > 1.5 * rewards[0]
