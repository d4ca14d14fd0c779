"""Batches and losses for the families of models that several test files try."""

import torch
import torch.nn.functional as F
from tiny import tiny_seq2seq

import rawloop as rl
from rawloop.text import hidden_states
from rawloop.text.translation import decoder_start, pack_pairs


def summed_loss(model, head, batch):
    hidden = hidden_states(model, batch)
    return rl.sum_over_logits(lambda x, part: F.cross_entropy(x, batch.targets[part], reduction="none"), hidden, head)


def seq2seq_case(family, **options):
    model = tiny_seq2seq(family, **options)
    lengths = [(5, 1), (30, 40), (2, 9), (41, 3), (17, 22), (8, 35), (90, 12)]
    sources = [torch.randint(4, 50, (length,)) for length, _ in lengths]
    labels = [torch.cat([torch.randint(4, 50, (length,)), torch.tensor([2])]) for _, length in lengths]
    start_id = decoder_start(model, labels[0].tolist())
    return (
        model,
        lambda rows: pack_pairs({"input_ids": sources, "labels": labels}, rows, start_id=start_id),
        sources,
        labels,
    )


ROUTERS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_5_text": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16} | MAMBA | EXPERTS,
}
SINKS = EXPERTS | {"sliding_window": 6}
