"""What `--torch_compile` compiles, counted, and its results against the eager model's."""

import copy

import pytest
import torch
import transformers
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from test_families import EXPERTS, seq2seq_case, summed_loss
from tiny import tiny_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

import rawloop as rl
from rawloop import flash
from rawloop.models import compiling
from rawloop.models.training_mode import compile_blocks, recompute_layers, start_training
from rawloop.text import continue_prompts, may_skip_weights, output_head, sample_groups, use_row_attention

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
    compiled = torch.compile(compiling._forward, dynamic=True, backend=backend)
    monkeypatch.setattr(compiling, "_compiled", lambda: compiled)
    torch.compiler.reset()
    counters.clear()
    yield found
    assert not counters["graph_break"]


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
    assert len(graphs) == 2 * kinds


def test_continuations_of_a_shared_prompt(graphs):
    pair = compiled_and_eager(transformers.AutoModelForCausalLM.from_config(tiny_config("mistral", sliding_window=6)))
    for length in (9, 70):
        replies = [[[4, 5, 6], [7] * 20], [[8, 9], [3, 4, 5, 6]]]
        assert_same_step(pair, rl.pack_continuations([range(3, 8), [9] * length], replies, [0, 1]))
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
        return compiling.attend_as_one_operator(*tensors, None, layout, torch.float64, True, None, 0.5, None, None)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert not torch.allclose(attend(*inputs), attend(*inputs, seed=1))


@pytest.mark.skipif(not flash._torch_function(), reason="this torch has no varlen_attn with windows")
def test_flash_attention_lies_inside_the_graph(graphs, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", num_key_value_heads=1))
    (model, _), _ = compiled_and_eager(model)
    monkeypatch.setattr(flash, "_has_flash", lambda device: True)
    layer = model.to("meta", torch.bfloat16).model.layers[0]  # where the kernel gives shapes, as it has none for a CPU
    for lengths in BATCHES[:3]:
        batch = rows_of(lengths).to("meta")
        hidden = model.model.embed_tokens(batch.input_ids[None])
        turns = [hidden.new_empty(1, hidden.shape[1], 16) for _ in range(2)]
        layer(hidden, position_embeddings=turns, row_layout=batch.layout).sum().backward()
    (graph,) = graphs
    assert "_varlen_attn" in graph.code and "rawloop" not in graph.code
