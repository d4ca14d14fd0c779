"""What `--torch_compile` compiles, counted, and its results against the eager model's."""

import copy
from functools import partial

import pytest
import torch
import torch._inductor
import torch.nn.functional as F
import transformers
from family_cases import EXPERTS, LINEAR, SINKS, seq2seq_case, summed_loss
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from tiny import tiny_config
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import rawloop as rl
from rawloop import compiler, flash
from rawloop.casts import BatchCasts
from rawloop.loss import Head
from rawloop.models import compiling
from rawloop.models.training_mode import compile_blocks, recompute_layers, start_training
from rawloop.text import (
    continue_prompts,
    hidden_and_router_loss,
    may_skip_weights,
    output_head,
    sample_groups,
    use_row_attention,
)

pytestmark = pytest.mark.slow
# The first has as many tokens as the model is wide, and the last is a filler.
BATCHES = [(20, 14), (90,), (3, 70, 9, 9, 40), (2, 2), ()]
NEWER_TORCH = pytest.mark.skipif(torch.__version__ < "2.11", reason="transformers' own code breaks the graph")


@pytest.fixture
def graphs(monkeypatch):
    """Every forward graph that reaches the compiler. They are traced as usual, but no kernels are made of them."""
    found = []

    def note(graph, inputs):
        found.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(
        fw_compiler=note,
        bw_compiler=lambda graph, _: make_boxed_func(graph),
        partition_fn=min_cut_rematerialization_partition,
    )
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, options: backend(graph, inputs))
    monkeypatch.setattr(compiler, "_failures", {})
    monkeypatch.setattr(compiler, "_choice", None)
    monkeypatch.setattr(compiler, "_compiled", {})
    torch.compiler.reset()
    return found


def rows_of(lengths):
    tokens = [torch.randint(3, 50, (length,)) for length in lengths]
    return rl.pack({"input_ids": tokens, "labels": tokens}, range(len(tokens)))


def compiled_and_eager(model, recompute=False):
    """Set both up in the order that the recipes do."""
    models = model, copy.deepcopy(model)
    compile_blocks(model)
    for one in models:
        start_training(one, dropout=True)
        if recompute:
            recompute_layers(one, None)
        assert use_row_attention(one)
        may_skip_weights(one)
    return [(one, output_head(one)) for one in models]


def assert_same_step(pair, batch, dtype=None):
    results = []
    for model, head in pair:
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            loss = summed_loss(model, head, batch) / max(1, len(batch.targets))
        results.append([loss, *(torch.autograd.grad(loss, [*model.parameters()]) if loss.requires_grad else ())])
    torch.testing.assert_close(*results, atol=2e-2 if dtype else 2e-5, rtol=1e-2 if dtype else 1e-4)


@pytest.mark.parametrize(
    ("family", "options", "recompute", "dtype", "kinds"),
    [
        ("llama", {"num_key_value_heads": 1}, False, None, 1),
        pytest.param("llama", {}, True, torch.bfloat16, 1, marks=NEWER_TORCH),
        ("gemma2", {"sliding_window": 6}, False, None, 2),
        pytest.param("mixtral", EXPERTS, False, torch.bfloat16, 1, marks=NEWER_TORCH),
    ],
)
def test_a_layer_is_one_graph_for_training_and_one_for_evaluation(family, options, recompute, dtype, kinds, graphs):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, num_hidden_layers=4, **options))
    pair = compiled_and_eager(model, recompute)
    assert not graphs
    for expected, training in enumerate([True, False], 1):
        for one, _ in pair:
            one.train(training)
        for lengths in BATCHES:
            with torch.set_grad_enabled(training):
                assert_same_step(pair, rows_of(lengths), dtype)
        assert len(graphs) == expected * kinds
    continue_prompts(model, [[4, 5], [6]], max_new_tokens=3)
    sample_groups(model, [[4, 5], [6]], [[0], [1]], count=2, max_new_tokens=3)
    assert len(graphs) == 2 * kinds and not compiler._failures


def test_continuations_of_a_shared_prompt(graphs):
    pair = compiled_and_eager(transformers.AutoModelForCausalLM.from_config(tiny_config("mistral", sliding_window=6)))
    for length in (9, 70):
        replies = [[[4, 5, 6], [7] * 20], [[8, 9], [3, 4, 5, 6]]]
        assert_same_step(pair, rl.pack_continuations([range(3, 8), [9] * length], replies, [0, 1]))
    assert_same_step(pair, rows_of((5, 9)))  # these share nothing
    assert len(graphs) == 1


def test_t5s_bias_gets_its_gradient(graphs):
    model, collate, _, _ = seq2seq_case("t5")
    pair = compiled_and_eager(model)
    for rows in ([1, 2, 3], [6], [0, 4, 5, 6]):
        assert_same_step(pair, collate(rows))
    assert len(graphs) == 4  # each stack's first layer makes the bias, and the others take it


def test_the_backward_pass_sees_the_dropout_of_the_forward():
    layout = rows_of((5, 4)).layout
    inputs = [torch.randn(1, 2, 7, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]

    def attend(*tensors, seed=0):
        torch.manual_seed(seed)
        return compiling.attend_as_one_operator(
            *tensors, None, layout, torch.float64, True, None, 0.5, None, None, False
        )

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert not torch.allclose(attend(*inputs), attend(*inputs, seed=1))


@pytest.mark.parametrize("has_sinks", [False, pytest.param(True, marks=NEWER_TORCH)])
def test_flash_attention_lies_inside_the_graph(has_sinks, graphs, monkeypatch):
    config = tiny_config("granite_swa" if has_sinks else "llama", num_key_value_heads=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    (model, _), _ = compiled_and_eager(model)
    monkeypatch.setattr(flash, "_has_flash", lambda device: True)
    layer = model.to("meta", torch.bfloat16).model.layers[0]  # where the kernel gives shapes, as it has none for a CPU
    tree = rl.pack_continuations([[3] * 9], [[[4, 5], [6, 7, 8]]], [0]).tree.tokens
    for batch in (one.to("meta") for one in [*map(rows_of, BATCHES[:4]), tree]):
        hidden = model.model.embed_tokens(batch.input_ids[None])
        turns = [hidden.new_empty(1, hidden.shape[1], 16) for _ in range(2)]
        layer(hidden, position_embeddings=turns, row_layout=batch.layout).sum().backward()
    (graph,) = graphs
    assert "_flash_attention_forward" in graph.code and "rawloop" not in graph.code
    assert not has_sinks or layer.self_attn.sinks.grad is not None


GEMMA_4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6}
GEMMA_4 |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "hidden_size_per_layer_input": 8}
GEMMA_4 |= {"vocab_size_per_layer_input": 50}


@NEWER_TORCH
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_text", LINEAR),  # its linear attention loops over a row's chunks
        ("gemma4_text", GEMMA_4),  # later layers read the keys that earlier ones note down
        ("gpt_oss", SINKS),
        ("mixtral", EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
    ],
)
@pytest.mark.parametrize("recompute", [False, True])
def test_other_kinds_of_layer_give_the_eager_update_and_stop_compiling(family, options, recompute, graphs):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **options))
    pair, counts = (model, copy.deepcopy(model)), []
    compile_blocks(model)
    for one in pair:
        start_training(one, dropout=True)
        if recompute:
            recompute_layers(one, None)
        use_row_attention(one)
    for lengths in [(20, 14), (3, 70, 9), (150, 4, 4, 4)]:
        batch, results = rows_of(lengths), []
        for one in pair:
            hidden, router_loss = hidden_and_router_loss(one, batch)
            loss = hidden[:, 0].mean() + router_loss / len(hidden)
            results.append([loss, *torch.autograd.grad(loss, [*one.parameters()], materialize_grads=True)])
        torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)
        counts.append(len(graphs))
    assert len(set(counts)) == 1 and counts[0] and not compiler._failures


@NEWER_TORCH
@pytest.mark.parametrize("compiled", [False, True])
def test_offloading_moves_each_layers_input_and_nothing_else(compiled, graphs, monkeypatch):
    moved, host = [], torch.autograd.graph.save_on_cpu()
    host.pack_hook = lambda tensor: moved.append(tensor.shape) or (tensor.device, tensor.detach().clone())
    monkeypatch.setattr("rawloop.models.training_mode.save_on_cpu", lambda pin_memory: host)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", num_hidden_layers=4))
    pair = [(one, output_head(one)) for one in (model, copy.deepcopy(model)) if use_row_attention(one)]
    recompute_layers(model, 0.75, offload=True)
    if compiled:
        compile_blocks(model)
    assert_same_step(pair, rows_of((20, 14)))
    assert moved == [(1, 32, 32)] * 3 and bool(graphs) == compiled


def smoothed(logits, targets, teacher):
    return F.cross_entropy(logits / 0.7, targets, reduction="none", label_smoothing=0.1)


def distilled(logits, targets, teacher):
    return F.kl_div(logits.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1)


def in_place(logits, targets, teacher):
    logits[:, 0] = -5
    return F.cross_entropy(logits, targets, reduction="none")


def reads_a_value(logits, targets, teacher):
    return logits.square().sum(-1) if logits.max() > -1e9 else logits.sum(-1)


@pytest.mark.parametrize("function", [smoothed, distilled, in_place, reads_a_value])
@pytest.mark.parametrize("over_logits", [rl.sum_over_logits, rl.map_logits])
def test_a_loss_is_one_graph_for_all_slices_or_else_runs_as_it_is(function, over_logits, graphs, monkeypatch, capsys):
    monkeypatch.setattr(rl.loss, "CPU_LOGITS", 7 * 37)
    compiler.set_compiling(True)
    head = Head(torch.nn.Linear(8, 37), *((1.0, None) if function is in_place else (2.0, 3.0)))

    def assert_equals_plain_torch(count):
        hidden, targets = torch.randn(count, 8, requires_grad=True), torch.randint(37, (count,))
        teacher = torch.randn(count, 37)
        ours = over_logits(lambda logits, part: function(logits, targets[part], teacher[part]), hidden, head).sum()
        theirs = function(head(hidden), targets, teacher).sum()
        results = [[one, *torch.autograd.grad(one, [hidden, *head.layer.parameters()])] for one in (ours, theirs)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)

    for count in (23, 37, 7, 2, 1, 8):
        assert_equals_plain_torch(count)
    fails, output = function is reads_a_value, capsys.readouterr().out
    assert len(graphs) == output.count("Compiling the loss") == 1 - fails and output.count("Could not") == fails


@pytest.mark.parametrize("frozen", [False, True])
def test_token_logprobs_are_fused(frozen, graphs, monkeypatch):
    monkeypatch.setattr(rl.loss, "CPU_LOGITS", 7 * 37)
    compiler.set_compiling(True)
    head, hidden = torch.nn.Linear(8, 37).requires_grad_(not frozen), torch.randn(23, 8, requires_grad=True)
    targets = torch.randint(37, (23,))
    ours = rl.token_logprobs(hidden, head, targets, temperature=0.5)
    theirs = (2 * head(hidden)).log_softmax(-1)[range(23), targets]
    torch.testing.assert_close(*([one, *torch.autograd.grad(one.sigmoid().sum(), hidden)] for one in (ours, theirs)))
    assert len(graphs) == 1


def test_a_python_that_the_compiler_refuses_costs_one_line(graphs, monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("torch.compile is not supported on this Python")

    monkeypatch.setattr(torch, "compile", refuse)
    assert [compiler.call_compiled("a sum", "kind", lambda one: one + 1, number) for number in range(3)] == [1, 2, 3]
    assert capsys.readouterr().out.count("not supported") == 1


def test_a_mistake_in_a_loss_is_raised_as_it_is(graphs, capsys):
    compiler.set_compiling(True)
    with pytest.raises(IndexError, match="out of range"):
        rl.sum_over_logits(lambda logits, part: logits.sum(5), torch.randn(4, 8), torch.nn.Linear(8, 9))
    assert not capsys.readouterr().out


@NEWER_TORCH
def test_a_layer_that_fails_after_another_was_compiled_is_still_recomputed_alike(graphs, capsys):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", num_hidden_layers=3))
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, output: output if output.sum() < 1e9 else -output)
    (ours, head), eager = compiled_and_eager(model)
    for layer in ours.model.layers:  # as diffusers does it, around the compiled forward
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    for lengths in BATCHES[:2]:
        assert_same_step([(ours, head), eager], rows_of(lengths))
    assert len(graphs) == capsys.readouterr().out.count("Could not compile LlamaDecoderLayer") == 1


def test_a_layers_casts_are_made_together_and_give_the_same_values():
    cast = torch.ops.prims.convert_element_type.default

    def layer(rows, first, second):
        first, second = cast(first, torch.bfloat16), cast(second, torch.bfloat16)
        products = (rows @ first).permute(1, 0), second @ first
        return [cast(one, torch.float32) for one in (*products, rows)]  # the last one can be fused, so it stays

    inputs = [torch.randn(5, 4).bfloat16(), torch.randn(4, 4), torch.randn(3, 4)]
    graph = make_fx(layer, tracing_mode="fake")(*inputs)
    BatchCasts()(graph.graph)
    graph.recompile()
    assert graph.code.count("prims.convert_element_type") == 1 and graph.code.count("aten._foreach_copy") == 2
    torch.testing.assert_close(graph(*inputs), layer(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_vocabulary_that_is_padded_for_cublas_gives_the_same_loss(compiled, graphs, monkeypatch):
    monkeypatch.setattr(rl.loss, "_has_cublas", lambda tensor: True)
    monkeypatch.setattr(rl.loss, "CPU_LOGITS", 7 * 37)
    compiler.set_compiling(compiled)
    head, hidden, targets = torch.nn.Linear(8, 37), torch.randn(23, 8, requires_grad=True), torch.randint(37, (23,))
    ours = rl.sum_over_logits(lambda logits, part: smoothed(logits, targets[part], None), hidden, head)
    theirs = smoothed(head(hidden), targets, None).sum()
    results = [[one, *torch.autograd.grad(one, [hidden, *head.parameters()])] for one in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert len(graphs) == compiled
