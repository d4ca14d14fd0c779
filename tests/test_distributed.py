"""Ranks, sharding and offloading."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers
from launch import CAUSAL_LM, assert_same_run, on_ranks, train
from tiny import tiny_config

import rawloop as rl
from rawloop.recipes.causal_lm import Loss
from rawloop.text import may_skip_weights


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
def test_offloading_and_partial_recomputing_change_no_bit(changes, causal_flags, tmp_path):
    train(CAUSAL_LM, causal_flags | changes | {"stop_after_step": 3}, ranks=2)
    train(CAUSAL_LM, causal_flags | changes, ranks=2)
    train(CAUSAL_LM, causal_flags | {"fsdp": changes.get("fsdp"), "output_dir": tmp_path / "plain"}, ranks=2)
    assert_same_run(causal_flags["output_dir"], tmp_path / "plain")


def speak_in_a_group_of_ones_own():
    rank = int(os.environ.pop("RANK"))  # as under mp.spawn
    del os.environ["LOCAL_RANK"]
    dist.init_process_group("gloo", rank=rank, world_size=2)
    rl.say(f"said by {rl.ddp_setup()[0]}")
    dist.barrier()


def test_only_rank_zero_speaks_whoever_started_the_ranks():
    output = on_ranks(2, speak_in_a_group_of_ones_own)
    assert "said by 0" in output and "said by 1" not in output
