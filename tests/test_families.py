"""Each family of models, on the path that it is given, against its own loss and gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from family_cases import EXPERTS, HYBRIDS, ROUTERS, SINKS, seq2seq_case, summed_loss
from observers import Watch
from tiny import tiny_config
from torch.nn.utils.rnn import pad_sequence

import rawloop as rl
from rawloop.models.forward import LAYER_STACKS
from rawloop.models.probes import FLAT_ENCODER_DECODERS, refuse_non_causal
from rawloop.recipes.causal_lm import Loss
from rawloop.text import (
    hidden_and_router_loss,
    hidden_states,
    label_logits,
    may_skip_weights,
    output_head,
    pack_labelled,
    use_row_attention,
)

LENGTHS = (2, 30, 9, 41, 140, 17, 60)


def assert_same_loss_and_gradients(ours, model, theirs, stock):
    torch.testing.assert_close(ours, theirs)
    (ours + theirs).backward()
    grads = [{name: p.grad for name, p in m.named_parameters() if p.grad is not None} for m in (model, stock)]
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "options", "obstacle"),
    [
        ("llama", {}, None),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}, None),
        ("llama", {"attn_implementation": "eager"}, None),
        ("gpt2", {}, None),
        ("phi", {}, None),  # its head has a bias
        ("mistral", {"sliding_window": 6}, None),
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.1, "final_logit_softcapping": 1.0}, None),
        ("gemma2", {"sliding_window": 6}, None),
        ("granite", {"logits_scaling": 4.0}, None),
        ("cohere", {"logit_scale": 0.3}, None),
        ("bloom", {}, "has no attention function that can be replaced"),
        ("mamba", {}, "MambaForCausalLM"),  # its state would carry over
        ("gpt_oss", SINKS, None),
        *((family, options, None) for family, options in HYBRIDS.items()),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "does not tell its recurrent"),
        ("llama4_text", EXPERTS | {"intermediate_size_mlp": 16}, "has layers of the kind chunked_attention"),
        ("llama4_text", EXPERTS | {"intermediate_size_mlp": 16, "layer_types": ["full_attention"] * 2}, "scales its"),
    ],
)
def test_decoders(family, options, obstacle, capsys, monkeypatch):
    monkeypatch.setattr(rl.loss, "CPU_LOGITS", 50 * 40)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **options))
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    stock, head = copy.deepcopy(model), output_head(model)
    assert use_row_attention(model) == (obstacle is None) and head.is_linear() and model.training
    assert (obstacle or "end to end without padding") in capsys.readouterr().out
    tokens = [torch.randint(50, (length,)) for length in LENGTHS]
    labels = [row.masked_fill(torch.arange(len(row)) % 5 > 2, -100) for row in tokens]
    data = {"input_ids": tokens, "labels": labels}
    batch = rl.pack(data, range(len(tokens)))

    sums = [stock(x[None], labels=y[None]).loss * (y[1:] != -100).sum() for x, y in zip(tokens, labels, strict=True)]
    count = len(batch.targets)
    assert_same_loss_and_gradients(summed_loss(model, head, batch) / count, model, sum(sums) / count, stock)

    def row_losses():
        batch = rl.pack(data, range(len(tokens)))
        return -rl.sum_by_row(rl.token_logprobs(hidden_states(model, batch), head, batch.targets), batch)

    torch.testing.assert_close(before := row_losses(), torch.stack(sums))
    tokens[3] = tokens[3].flip(0)
    assert (row_losses() != before).nonzero().tolist() == [[3]]
    prompts = {"input_ids": tokens[1][:12].view(2, 6), "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])}
    torch.testing.assert_close(*(m.eval().generate(**prompts, max_new_tokens=4) for m in (model, stock)))


def test_a_model_that_changes_its_logits_in_its_own_way_computes_them_itself(capsys):
    class Odd(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits[..., :40].sin()
            return output

    model = Odd(tiny_config("llama"))
    stock, head, tokens = copy.deepcopy(model), output_head(model), torch.randint(40, (20,))
    assert "all held at once" in capsys.readouterr().out
    ours = summed_loss(model, head, rl.pack({"input_ids": [tokens], "labels": [tokens]}, [0])) / 19
    assert_same_loss_and_gradients(ours, model, F.cross_entropy(stock(tokens[None]).logits[0, :-1], tokens[1:]), stock)


def test_a_model_that_sees_the_future_is_refused():
    with pytest.raises(rl.UsageError, match="not a causal model"):
        refuse_non_causal(transformers.AutoModelForCausalLM.from_config(tiny_config("bert")))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in (*FLAT_ENCODER_DECODERS, "umt5", "m2m_100", "t5gemma")),
        ("mbart", {"tie_word_embeddings": False}),
        ("mbart", {"attn_implementation": "eager"}),
        ("t5", {"tie_word_embeddings": False}),
    ],
)
@pytest.mark.parametrize("recompute", [False, True])
def test_encoder_decoders(family, options, recompute):
    model, collate, sources, labels = seq2seq_case(family, **options)
    stock, head, batch = copy.deepcopy(model), output_head(model), collate(range(len(labels)))
    assert use_row_attention(model) == (family in FLAT_ENCODER_DECODERS) and head.is_linear()
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    theirs = stock(
        input_ids=pad_sequence(sources, batch_first=True, padding_value=stock.config.pad_token_id),
        attention_mask=pad_sequence([torch.ones_like(row) for row in sources], batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
    ).loss
    assert_same_loss_and_gradients(summed_loss(model, head, batch) / len(batch.targets), model, theirs, stock)


@pytest.mark.parametrize("family", ["mbart", "t5"])
def test_a_flat_step_never_reads_a_value_back_from_the_device(family):
    model, collate, _, _ = seq2seq_case(family)
    head, batch = output_head(model), collate([0, 1, 2, 3])
    use_row_attention(model)
    with Watch() as watch:
        summed_loss(model, head, batch).backward()
    assert "aten.mm.default" in watch.operations
    assert not {"aten._local_scalar_dense.default", "aten.nonzero.default"} & watch.operations


def test_a_filler_weighs_nothing_but_reaches_every_parameter():
    model, collate, _, _ = seq2seq_case("mbart")
    use_row_attention(model)
    (loss := summed_loss(model, output_head(model), collate([]))).backward()
    assert loss == 0
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("family", [*LAYER_STACKS, "albert", "gpt2", "llama"])
def test_classifiers_and_taggers(family, per_token):
    kind = getattr(transformers, f"AutoModelFor{'Token' if per_token else 'Sequence'}Classification")
    model = kind.from_config(tiny_config(family, num_labels=3))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    stock = copy.deepcopy(model)
    assert use_row_attention(model) or family == "albert"  # its pooling reads only the sequence's first token
    tokens = [torch.randint(3, 50, (length,)) for length in LENGTHS]
    labels = [torch.randint(3, (len(row) if per_token else 1,)) for row in tokens]
    batch = pack_labelled({"input_ids": tokens, "labels": labels}, range(len(tokens)))
    theirs = sum(stock(row[None], labels=y[None]).loss * len(y) for row, y in zip(tokens, labels, strict=True))
    ours = F.cross_entropy(label_logits(model, batch), batch.targets)
    assert_same_loss_and_gradients(ours, model, theirs / len(batch.targets), stock)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("mistral", {"sliding_window": 6}), ("mamba", {}), ("lfm2", HYBRIDS["lfm2"])]
)
def test_branches_that_share_their_start_equal_one_row_for_each(family, options):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **options))
    stock, head = copy.deepcopy(model), output_head(model)
    use_row_attention(model)
    start, first, middle, second, third = (torch.randint(50, (length,)) for length in (40, 9, 30, 5, 7))
    tokens = torch.cat([start, first, middle, second, third])
    labels = torch.cat([start * 0 - 100, first, middle * 0 - 100, second, third])
    data = {"input_ids": [start, tokens], "labels": [start, labels], "branches": [[], [49, 38, 84, 60]]}
    rows = [(start, 1), (torch.cat([start, first]), 40), (torch.cat([start[:38], middle, second]), 68)]
    rows.append((torch.cat([start[:38], middle[:22], third]), 61))
    theirs = sum(F.cross_entropy(stock(x[None]).logits[0, at - 1 : -1], x[at:], reduction="sum") for x, at in rows)
    assert_same_loss_and_gradients(summed_loss(model, head, rl.pack(data, [0, 1])) / 59, model, theirs / 59, stock)


MIXTURES = {
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": EXPERTS,
    "nllb-moe": {"num_experts": 4, "encoder_sparse_step": 2, "decoder_sparse_step": 2, "moe_token_dropout": 0.0},
    "switch_transformers": {"num_experts": 4, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
}


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_of_experts_keeps_its_router_loss(family):
    if family in ("nllb-moe", "switch_transformers"):
        quiet = {"router_jitter_noise": 0.0, "activation_dropout": 0.0, "second_expert_policy": "all"}
        model, collate, _, labels = seq2seq_case(family, **MIXTURES[family], **ROUTERS, **quiet)
        batch = collate([0, 1, 2])
        padded = {"input_ids": batch.source.pad(batch.source.input_ids, model.config.pad_token_id)}
        padded |= {
            "attention_mask": batch.source.pad(batch.source.input_ids * 0 + 1),
            "decoder_input_ids": batch.pad(batch.input_ids),
        }
        padded |= {"decoder_attention_mask": batch.pad(batch.input_ids * 0 + 1)}
        padded["labels"] = pad_sequence(labels[:3], batch_first=True, padding_value=-100)
    else:
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **MIXTURES[family], **ROUTERS))
        tokens = [torch.randint(1, 50, (length,)) for length in (9, 30, 17)]
        batch = rl.pack({"input_ids": tokens, "labels": tokens}, [0, 1, 2])
        labels = pad_sequence(tokens, batch_first=True, padding_value=-100)
        # A row's last token is only predicted, never read, so no router sees it.
        padded = {
            "input_ids": labels.clamp(min=0),
            "attention_mask": (labels.roll(-1, 1) >= 0).long(),
            "labels": labels,
        }
        padded["attention_mask"][:, -1] = 0
    stock, head = copy.deepcopy(model), output_head(model)
    assert use_row_attention(model) == (family in ("mixtral", "qwen3_moe", "olmoe", "gpt_oss"))
    hidden, router_loss = hidden_and_router_loss(model, batch)
    count = len(batch.targets)
    assert router_loss / count > 0.3
    ours = (router_loss - rl.token_logprobs(hidden, head, batch.targets).sum()) / count
    assert_same_loss_and_gradients(ours, model, stock(**padded).loss, stock)
    assert hidden_and_router_loss(model.eval(), batch)[1] == 0


@pytest.mark.parametrize(
    ("family", "is_flat"), [("bert", True), ("xlm-roberta", True), ("qwen3", True), ("mpnet", False)]
)
def test_a_model_without_a_head_gives_its_last_hidden_state(family, is_flat):
    model = transformers.AutoModel.from_config(tiny_config(family))
    stock = copy.deepcopy(model)
    assert use_row_attention(model) == is_flat
    assert may_skip_weights(model) == (family != "qwen3")  # the others have a pooler
    tokens = [torch.cat([torch.arange(5, 12), torch.randint(3, 50, (length,))]) for length in LENGTHS]
    ours = hidden_states(model, pack_labelled({"input_ids": tokens, "labels": tokens}, range(len(tokens))))
    theirs = torch.cat([stock(row[None]).last_hidden_state[0] for row in tokens])
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


def test_a_module_that_does_not_run_on_tokens_alone_is_left_as_it_is():
    shape = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    whisper = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**shape))
    for module in (whisper, seq2seq_case("t5")[0].encoder.block, transformers.T5Model(seq2seq_case("t5")[0].config)):
        assert may_skip_weights(module) and not use_row_attention(module)
    batch = rl.pack({"input_ids": [[3, 4]], "labels": [[3, 4]]}, [0])
    for module in (whisper, torch.nn.Linear(2, 2)):
        for helper in (hidden_states, hidden_and_router_loss, label_logits, lambda model, _: output_head(model)):
            with pytest.raises(rl.UsageError, match=f"reads tokens, not a {type(module).__name__}"):
                helper(module, batch)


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
