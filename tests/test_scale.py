"""What large models need: checkpoints from every rank, lean sharding, the flash kernel's inputs, and throughput."""

import re
import threading

import pytest
import torch
import transformers
from edits import edited, prelude
from flash_on_cpu import use_plain_flash
from launch import CAUSAL_LM, LOMO, assert_same_run, logged, on_ranks, refused, train, weights
from text_cases import prepare_case
from tiny import tiny_config
from torch.utils.flop_counter import FlopCounterMode

import rawloop as rl
from rawloop import attention, flash
from rawloop.checkpoint import writer
from rawloop.checkpoint.manifest import damage, read_manifest
from rawloop.recipes.causal_lm import Args, Loss
from rawloop.run import apply_model_flags
from rawloop.run.speed import decoder_flops
from rawloop.text import may_skip_weights, use_row_attention

AS_IF_LARGE = prelude("from rawloop.checkpoint import writer; writer.PART_BYTES = writer.BACKGROUND_BYTES = 1000")


@pytest.fixture
def flags(translate_flags, tmp_path):
    return prepare_case("causal_lm", translate_flags, tmp_path)[1]


def llama(**options):
    return transformers.AutoModelForCausalLM.from_config(tiny_config("llama", **options))


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_checkpoint_in_parts_is_ordinary_and_resumes_on_any_ranks(fsdp, flags, tmp_path):
    script, run = edited(CAUSAL_LM, tmp_path, AS_IF_LARGE), flags["output_dir"]
    flags |= {"fsdp": fsdp, "save_steps": 1, "disable_dropout": True, "adam_epsilon": 1e-4}
    train(script, flags | {"stop_after_step": 4}, ranks=3)
    assert len(list(run.glob("checkpoint-4/*-of-00003.safetensors"))) == 6 and damage(run / "checkpoint-4") is None
    assert read_manifest(run / "checkpoint-4")["format"] == 2
    train(script, flags | {"resume_from_checkpoint": run / "checkpoint-4", "output_dir": tmp_path / "two"}, ranks=2)
    train(script, flags, ranks=3)
    train(CAUSAL_LM, flags | {"output_dir": tmp_path / "plain"}, ranks=3)
    assert_same_run(run, tmp_path / "plain")
    torch.testing.assert_close(weights(tmp_path / "two/model"), weights(run / "model"), atol=1e-4, rtol=0)
    # This one was written while step 3 changed the weights.
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run / "checkpoint-2").state_dict()
    torch.testing.assert_close(loaded, weights(tmp_path / "plain/checkpoint-2"), atol=0, rtol=0)


def test_a_rank_that_cannot_write_its_part_stops_the_run_and_leaves_no_checkpoint(flags, tmp_path):
    fail = """
def failing(path, *args, write=writer.write_tensors):
    if rl.rank_and_world()[0] == 1 and "checkpoint-4" in str(path):
        raise OSError(28, "No space left on device")
    return write(path, *args)
writer.write_tensors = failing
"""
    script = edited(CAUSAL_LM, tmp_path, AS_IF_LARGE, prelude(fail))
    assert "checkpoint-4: No space left" in refused(script, flags | {"save_steps": 2, "save_total_limit": 1}, ranks=2)
    assert [path.name for path in flags["output_dir"].glob("*checkpoint*")] == ["checkpoint-2"]


def test_a_background_save_returns_before_it_writes_and_holds_the_weights_of_that_moment(tmp_path, monkeypatch):
    gate, write, net = threading.Event(), writer.write_tensors, torch.nn.Linear(3, 3)
    monkeypatch.setattr(writer, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(writer, "write_tensors", lambda *args: gate.wait(60) and write(*args))
    before = net.weight.detach().clone()
    assert not rl.save_checkpoint(tmp_path, 1, net, background=True).exists()
    torch.nn.init.zeros_(net.weight)
    gate.set()
    assert rl.load_checkpoint(tmp_path, net) == 1 and torch.equal(net.weight, before)


def test_saves_that_share_a_host_buffer_each_hold_their_own_values_of_every_type(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BACKGROUND_BYTES", 0)
    net, saved = torch.nn.Sequential(torch.nn.Linear(3, 3).bfloat16(), torch.nn.BatchNorm1d(3)), {}
    for step in (1, 2, 3):
        saved[step] = {name: value.fill_(step).clone() for name, value in net.state_dict().items()}
        rl.save_checkpoint(tmp_path, step, net, keep=3, background=True)
    for step, expected in saved.items():
        rl.load_checkpoint(tmp_path / f"checkpoint-{step}", net)
        torch.testing.assert_close(dict(net.state_dict()), expected, rtol=0, atol=0)


def run_sharded_experts():
    _, _, device = rl.ddp_setup()
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("mixtral", num_local_experts=2)).bfloat16()
    assert may_skip_weights(model)
    stored, seen = {name: weight.float() for name, weight in model.state_dict().items()}, set()
    net = rl.shard(Loss(model), device, compute_dtype=torch.bfloat16)
    torch.testing.assert_close({name: weight.full_tensor() for name, weight in model.state_dict().items()}, stored)
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda module, _: seen.update(weight.dtype for weight in module.parameters()))
    with rl.sync_gradients(net, False):
        net(rl.pack({"input_ids": [[4, 5, 6]], "labels": [[4, 5, 6]]}, [0])).backward()
    assert seen == {torch.bfloat16}
    assert all(w.grad.dtype == torch.float32 and w.grad.to_local().numel() * 2 == w.numel() for w in net.parameters())


def test_fsdp_keeps_fp32_shards_computes_in_16_bits_and_holds_no_whole_gradient():
    on_ranks(2, run_sharded_experts)


@pytest.mark.parametrize("changes", [{"fsdp": True, "cpu_offload": True}, {"recompute_share": 0.5}], ids=str)
def test_offloading_and_partial_recomputing_change_no_bit(changes, flags, tmp_path):
    train(CAUSAL_LM, flags | changes | {"stop_after_step": 3}, ranks=2)
    train(CAUSAL_LM, flags | changes, ranks=2)
    train(CAUSAL_LM, flags | {"fsdp": changes.get("fsdp"), "output_dir": tmp_path / "plain"}, ranks=2)
    assert_same_run(flags["output_dir"], tmp_path / "plain")


@pytest.mark.parametrize(("share", "recomputed"), [(0, []), (0.5, [1, 0]), (1, [3, 2, 1, 0])])
def test_recompute_share_recomputes_the_first_layers(share, recomputed):
    model, calls = llama(num_hidden_layers=4), []
    apply_model_flags(model, Args(recompute_share=share))
    loss = model(torch.tensor([[4, 5]]), use_cache=False).logits.sum()
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.register_forward_pre_hook(lambda *_, number=number: calls.append(number))
    loss.backward()
    assert calls == recomputed


def test_the_probes_run_only_the_layers_that_show_each_kind():
    kinds = ["sliding_attention"] * 2 + ["full_attention"] * 10
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config("gemma3_text", num_hidden_layers=12, layer_types=kinds)
    )
    ran = set()
    for number, layer in enumerate(model.model.layers):
        layer.register_forward_hook(lambda *_, number=number: ran.add(number))
    assert use_row_attention(model) and Loss(model).head.is_linear() and not may_skip_weights(model)
    assert ran == {0, 1, 2} and len(model.model.layers) == 12
    model.model.spare = torch.nn.Linear(2, 2)
    assert may_skip_weights(model)


def attention_inputs(device="cpu"):
    batch = rl.pack_continuations([[1] * 6, [1] * 3], [[[2] * 5, [3] * 3], [[4] * 9]], [0, 1])
    batch = batch.to(device).tree.tokens
    tensors = [torch.randn(1, heads, len(batch.input_ids), 16).to(device, torch.bfloat16) for heads in (4, 2, 2)]
    return *tensors, batch.layout


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 4), (False, None)])
def test_the_flash_path_hands_the_kernel_the_right_rows_and_builds_no_mask(causal, window, monkeypatch):
    *tensors, layout = attention_inputs()
    expected = attention.attend_by_row(*tensors, layout, causal=causal, window=window, scale=0.3)
    use_plain_flash(monkeypatch)
    layout = attention_inputs()[-1]  # a layout chooses its kernel when it is made
    actual = attention.attend_by_row(*tensors, layout, causal=causal, window=window, scale=0.3)
    assert not layout.masks
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)


def test_torchs_own_function_takes_those_arguments_on_the_meta_device(monkeypatch):
    monkeypatch.setattr(flash, "_has_flash", lambda device: True)
    query, key, value, layout = attention_inputs("meta")
    output = attention.attend_by_row(query, key.requires_grad_(), value, layout, causal=True, window=4, dropout=0.1)
    assert output.shape == query.transpose(1, 2).shape and torch.autograd.grad(output.sum(), key)[0].shape == key.shape


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(("prefix", "window"), [(0, 5), (0, 23), (150, 30), (150, None)])
def test_a_long_row_needs_no_mask_of_its_whole_length(prefix, window, softcap, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 16)
    places = torch.arange(prefix + 70)
    sides = [attention.Segments([len(part)], 0 * part, part) for part in (places[prefix:], places)]
    query, key, value = (torch.randn(1, 2, side.lengths[0], 8, requires_grad=True) for side in (*sides, sides[1]))
    layout = attention.RowLayout(*sides)
    ours = attention.attend_by_row(query, key, value, layout, causal=True, window=window, softcap=softcap)

    behind, scores = places[prefix:, None] - places, query @ key.mT / 8**0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    theirs = (scores.masked_fill((behind < 0) | (behind >= (window or 999)), -torch.inf).softmax(-1) @ value).transpose(
        1, 2
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(one.square().sum(), [query, key, value]) for one in (ours, theirs))
    )
    ((mask,),) = layout.masks.values()
    assert mask.shape == (16, 15 + window if window else len(places))


def test_fp16_does_not_overflow_in_the_heads_summed_gradient():
    weight, hidden = torch.zeros(4, 2, requires_grad=True), torch.full((400, 2), 500.0)
    with torch.autocast("cpu", torch.float16):
        (rl.vocab_loss(hidden, weight, torch.zeros(400, dtype=torch.long)) / 400).backward()
    torch.testing.assert_close(weight.grad[:, 0], torch.tensor([-375.0, 125, 125, 125]))


def test_the_counted_operations_are_torchs_own_count():
    model = llama(tie_word_embeddings=False)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 40, dtype=torch.long)).logits.sum().backward()
    flops = decoder_flops(model)
    unseen = flops.per_pair * 40 * 39 / 2  # eager attention also multiplies what it then masks
    assert flops.of([(40, 40)], 40) + unseen == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_the_log_gives_tokens_a_second_memory_and_utilisation(flags):
    output = train(CAUSAL_LM, flags | {"peak_tflops": 1e-3, "max_steps": 1}, ranks=2)
    names = ("tokens_per_second", "seconds_per_step", "targets", "mfu", "peak_memory_gib")
    rate, seconds, targets, mfu, memory = (logged(flags["output_dir"], name)[0][1] for name in names)
    assert targets < round(rate * seconds) < 4 * targets and memory > 0.05 and "tokens/s  MFU" in output
    per_token = decoder_flops(llama()).per_token
    saved = int(re.search(r"saved (\d+)% of the tokens|$", output)[1] or 0) / 100
    assert per_token < mfu * 2e9 / (rate * (1 - saved)) < 2 * per_token


def test_lomo_takes_mixed_precision_for_its_dtype(flags):
    flags |= {"mixed_precision": "bf16", "max_new_tokens": None, "per_device_train_batch_size": 7, "max_steps": 1}
    train(LOMO, flags)
    assert {weight.dtype for weight in weights(flags["output_dir"] / "model").values()} == {torch.bfloat16}
