"""Every causal family in transformers, on a tiny config: it equals its own loss and gradients, or is refused by name.

Not part of the default run. Run it after upgrading transformers: pytest -m sweep -n 2 -rs
"""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from plain_sampling import draw_plainly
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import rawloop as rl
from rawloop.models.probes import refuse_non_causal
from rawloop.text import hidden_and_router_loss, output_head, sample_groups, use_row_attention

pytestmark = pytest.mark.sweep
VOCABULARY, LENGTHS = 128, (2, 30, 9, 80)
SMALL = {
    32: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim emb_dim dim attention_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size mlp_dim",
    16: "head_dim moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank v_head_dim "
    "kv_channels shared_intermediate_size expert_ffn_hidden_size intermediate_size_mlp mamba_d_head mamba_chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size mamba_d_state",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_local_experts num_experts "
    "n_routed_experts moe_num_experts mamba_n_heads",
    2: "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads num_experts_per_tok moe_topk moe_k num_experts_per_token",
    1: "n_group topk_group first_k_dense_replace",
    VOCABULARY: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}


# The default configs of these leave out their layers' kinds, or have only one kind.
TWO_KINDS = {"lfm2": "conv", "lfm2_moe": "conv", "granitemoehybrid": "linear_attention"}
GIVEN = {family: {"layer_types": [kind, "full_attention"] * 2} for family, kind in TWO_KINDS.items()}
GIVEN |= {"bamba": {"attn_layer_indices": [1, 3]}, "falcon_h1": {"mamba_d_ssm": 64}}
NEEDED = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")


def shrunk(config):
    """Return the settings that make this config tiny and free of dropout."""
    changes = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and (inner := getattr(config, name)) is not None:
            changes[name] = type(inner)(**shrunk(inner))
        elif name in SIZES and (type(value) is int or (value is None and name in NEEDED)):
            changes[name] = SIZES[name]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            changes[name] = 0.0
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            changes[name] = 0 if name == "pad_token_id" else 1
    if hasattr(config, "qk_rope_head_dim") and "head_dim" in changes:  # there it means the part that is rotated
        changes["head_dim"] = SIZES["qk_rope_head_dim"]
    return changes | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})


def build(family):
    config = transformers.AutoConfig.for_model(family)
    config = type(config)(**shrunk(config) | GIVEN.get(family, {}))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > 3e7:
        raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_family_is_equal_or_refused_by_name(family, record_property):
    tokens = [torch.randint(4, 100, (length,), generator=torch.manual_seed(length)) for length in LENGTHS]
    count = sum(LENGTHS) - len(LENGTHS)
    try:  # nothing of rawloop runs in here
        model = build(family)
        stock = copy.deepcopy(model)
        logits = [stock(row[None], use_cache=False).logits[0, :-1] for row in tokens]
        theirs = F.cross_entropy(torch.cat(logits).float(), torch.cat([row[1:] for row in tokens]))
        theirs.backward()
        again = stock(tokens[1][None], use_cache=False).logits[0, :-1]
    except Exception as error:
        pytest.skip(f"does not build or run when tiny: {type(error).__name__}: {str(error)[:80]}")
    if not torch.allclose(again, logits[1], atol=1e-5):
        pytest.skip("its own forward is random")

    try:
        refuse_non_causal(model)
        head = output_head(model)
    except rl.UsageError as error:
        assert type(model).__name__ in str(error)
        return record_property("path", "refused")
    record_property("path", "flat" if use_row_attention(model) else "padded")
    batch = rl.pack({"input_ids": tokens, "labels": tokens}, range(len(tokens)))
    hidden, router_loss = hidden_and_router_loss(model, batch)
    total = rl.sum_over_logits(lambda x, part: F.cross_entropy(x, batch.targets[part], reduction="sum"), hidden, head)
    ours = (total + router_loss) / count
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    ours.backward()
    for (name, weight), expected in zip(model.named_parameters(), stock.parameters(), strict=True):
        grads = [torch.zeros_like(weight) if each.grad is None else each.grad for each in (weight, expected)]
        torch.testing.assert_close(*grads, atol=1e-5 + 1e-4 * grads[1].abs().max().item(), rtol=0, msg=name)


@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_family_is_sampled_from_its_own_distribution_or_refused_by_name(family, record_property):
    prompts, seeds = [[5, 6, 7, 8, 9], [4, 30], [*range(40, 60)]], [[0], [1], [2]]
    try:  # nothing of rawloop runs in here
        model = build(family).eval()
        model.generation_config.eos_token_id = [*range(0, VOCABULARY, 8)]  # so that replies end at different moments
        temperature = model(torch.tensor(prompts[2:]), use_cache=False).logits.std().item() / 2
        expected = [
            [draw_plainly(model, prompt, seed, number, 8, temperature) for number in range(2)]
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
    except Exception as error:
        pytest.skip(f"does not build or run when tiny: {type(error).__name__}: {str(error)[:80]}")
    try:
        refuse_non_causal(model)
        output_head(model)
        record_property("path", "flat" if use_row_attention(model) else "padded")
        assert sample_groups(model, prompts, seeds, count=2, max_new_tokens=8, temperature=temperature) == expected
    except rl.UsageError as error:
        assert type(model).__name__ in str(error)
        record_property("path", "refused")
