"""The sampler against replies that are drawn one at a time, with no cache and no batch."""

import copy
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from family_cases import HYBRIDS, SINKS
from launch import on_ranks
from plain_sampling import draw_plainly
from replaying import record_trace, replay_traces, use_paged_flash
from tiny import byte_tokenizer, tiny_config
from torch.distributed.fsdp import register_fsdp_forward_method

import rawloop as rl
from rawloop import UsageError
from rawloop.distributed import is_sharded
from rawloop.models.lora import add_adapters, lora_config
from rawloop.sampling import sampler as sampling
from rawloop.sampling import weights
from rawloop.sampling.uncached import has_good_cache
from rawloop.text import Sampler, sample_groups, use_row_attention

LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4}
FAMILIES = {
    "llama": {"num_key_value_heads": 1},
    "gpt2": {},
    "mistral": {"sliding_window": 3},
    "gemma2": {"attn_logit_softcapping": 0.3, "sliding_window": 4, "query_pre_attn_scalar": 1},
    "deepseek_v3": LATENT | {"head_dim": 8},  # its values are of another size than its keys
    "gpt_oss": SINKS,
    **HYBRIDS,
    "bloom": {},  # these two have no row attention
    "roberta": {"is_decoder": True, "use_cache": True},
}
PADDED = ("bloom", "roberta")
PROMPTS = [[5, 6, 7, 8, 9], [4], [9, 9], [7] * 35, [8, 4, 6]]
SEEDS = [[1, number] for number in range(5)]


def tiny(family, vocab_size=20):
    config = tiny_config(family, vocab_size, **FAMILIES[family] | {"initializer_range": 0.3})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.generation_config.update(eos_token_id=[2, 3], top_k=1, repetition_penalty=9.0, do_sample=True)
    return model


def tokens_fed(model):
    """Switch the model to row attention, and return a list that gets the size of each forward."""
    assert use_row_attention(model) == (model.config.model_type not in PADDED)
    sample_groups(model, [[4]], [[0]], count=1, max_new_tokens=1)  # a hybrid is probed once
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: seen.append(inputs[0].numel()))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_do_not_depend_on_the_batch_and_each_token_is_computed_once(family):
    model = tiny(family)
    expected = [[draw_plainly(model, p, s, n, 12, 1.5) for n in range(3)] for p, s in zip(PROMPTS, SEEDS, strict=True)]
    lengths, seen = [len(reply) for group in expected for reply in group], tokens_fed(model)
    assert min(lengths) < max(lengths)
    for max_replies in (1, 5, 7, 100):
        seen.clear()
        options = {"count": 3, "max_new_tokens": 12, "temperature": 1.5, "max_replies": max_replies}
        assert sample_groups(model, PROMPTS, SEEDS, **options) == expected
        if family not in PADDED:
            assert sum(seen) == sum(map(len, PROMPTS)) + sum(lengths) - len(lengths)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only MKL needs them")
def test_on_two_threads_products_in_blocks_give_the_same_replies(request):
    config = tiny_config("llama", 20, hidden_size=256, intermediate_size=264, mlp_bias=True)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.eos_token_id, layer, swapped = [2], model.model.layers[0].mlp.up_proj, []
    torch.nn.init.normal_(layer.bias)
    expected = [[draw_plainly(model, [7] * 70, [0], number, 6, 1.0) for number in range(3)]]
    tokens_fed(model)
    layer.register_forward_hook(lambda *_: swapped.append("forward" in vars(layer)))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    assert sample_groups(model, [[7] * 70], [[0]], count=3, max_new_tokens=6) == expected
    assert all(swapped) and "forward" not in vars(layer)


def test_waiting_replies_start_as_others_finish():
    seen = tokens_fed(model := tiny("llama"))
    groups = sample_groups(model, [[4]] * 40, [[n] for n in range(40)], count=1, max_new_tokens=60, max_replies=4)
    lengths = [len(reply) for (reply,) in groups]
    assert max(seen) == 4 and max(lengths) > 3 * min(lengths)
    # Each full forward gives four tokens. The others begin a reply, or drain the very last ones.
    assert sum(size < 4 for size in seen) <= 40 + max(lengths)
    assert sum(size == 4 for size in seen) >= (sum(lengths) - 40 - 3 * max(lengths)) / 4


def test_a_prompts_keys_are_held_once_for_its_group_and_freed_at_the_end():
    tokens_fed(model := tiny("llama"))
    sampler = Sampler(model, [[7] * 130], [[0]], count=16, max_new_tokens=8)
    sampler.run()
    buffers = [*map(weakref.ref, sampler.decoder.cache.pages.values())]
    assert [len(buffer()) for buffer in buffers] == [1 + 128 // 16 + 16] * 4
    while sampler.run():
        pass
    assert all(buffer() is None for buffer in buffers)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_as_many_replies_run_as_fit_the_budget(family, monkeypatch):
    seen, most = tokens_fed(model := tiny(family)), {}
    model.generation_config.eos_token_id = None
    options = {"prompts": [[4]] * 12, "seeds": [[n] for n in range(12)], "count": 2, "max_new_tokens": 20}
    expected = sample_groups(model, **options)
    for budget in (1, 120_000, 10**9):
        seen.clear()
        sampler = Sampler(model, cache_gb=budget / 1e9, **options)
        while stopped := sampler.run():
            assert all(reply.tokens == expected[reply.prompt][reply.number] for reply in stopped)
            buffers = sampler.decoder.cache.pages | sampler.decoder.cache.states
        most[budget] = max(seen)
        if budget == 120_000:  # the spare page and slot come on top
            assert 0.6 * budget < sum(buffer[1:].nbytes for buffer in buffers.values()) <= budget
    assert 2 == most[1] < most[120_000] < most[10**9] == 24
    monkeypatch.setattr(sampling, "PREFILL_TOKENS", 3)
    seen.clear()
    assert sample_groups(model, **options) == expected and seen[:6] == [1, 3, 3, 3, 2, 24]


def next_context(prompt, number, context, tokens):
    """Most go on. Others lose the start of their reply, the end of the prompt or all, or gain nothing."""
    whole = context + tokens
    return [[*whole, 5, 6], context + tokens[1:] + [4], [*context[:-1], 11, *tokens], [12, 13], whole[:-1]][
        (prompt + number) % 5
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_goes_on_after_any_context(family, monkeypatch):
    model, expected = tiny(family), {}
    for at, number in np.ndindex(5, 3):
        context = PROMPTS[at]
        for turn in range(1 + (at + number) % 3):
            expected[at, number, turn] = tokens = draw_plainly(model, context, SEEDS[at], number, 6, 1.0, turn)
            context = next_context(at + turn, number, context, tokens)
    tokens_fed(model)

    def in_turns(at_least, **options):
        """Each reply is kept through one more call before it goes on, as if a tool were at work."""
        sampler, found, kept = Sampler(model, PROMPTS, SEEDS, count=3, max_new_tokens=6, **options), {}, []
        while (stopped := sampler.run(at_least=at_least, keep=kept)) or kept:
            for reply in kept:
                sampler.go_on(reply, next_context(reply.prompt + reply.turn, reply.number, reply.context, reply.tokens))
            for reply in stopped:
                found[reply.prompt, reply.number, reply.turn] = reply.tokens
                assert reply.is_cut == (reply.tokens[-1] not in (2, 3))
            kept = [reply for reply in stopped if reply.turn < (reply.prompt + reply.number) % 3]
        return found

    assert in_turns(1) == in_turns(4, max_replies=7) == in_turns(2, cache_gb=4e-5) == expected
    assert in_turns(1, cache_gb=1e-9) == expected  # so every reply that waits loses its keys
    if family in ("llama", "lfm2"):
        replay_traces(monkeypatch)
        assert in_turns(1) == expected


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_going_on_computes_only_the_new_tokens_and_ends_at_max_length(family):
    seen = tokens_fed(model := tiny(family))
    sampler = Sampler(model, [[7] * 30], [[0]], count=1, max_new_tokens=5, max_length=70)
    while stopped := sampler.run():
        if len(whole := stopped[0].context + stopped[0].tokens) < 68:
            sampler.go_on(stopped[0], [*whole, 5, 6])
    assert 68 <= len(whole) <= 70 and sum(seen) == len(whole) - 1


def test_a_reply_stops_at_given_tokens_and_at_strings_that_span_tokens():
    tokenizer = byte_tokenizer()
    model, options = tiny("llama", len(tokenizer)), {"count": 1, "max_new_tokens": 30}
    whole = draw_plainly(model, [4], [0], 0, 30, 1.0)
    tokens_fed(model)
    assert sample_groups(model, [[4]], [[0]], stop_tokens=[whole[5]], **options) == [
        [whole[: whole.index(whole[5]) + 1]]
    ]
    texts = [tokenizer.decode([token]) for token in whole]
    at = next(at for at in range(3, 29) if (texts[at] + texts[at + 1]).isascii())
    strings = ["never said", texts[at][-1] + texts[at + 1][0]]
    assert sample_groups(model, [[4]], [[0]], stop_strings=strings, tokenizer=tokenizer, **options) == [
        [whole[: at + 2]]
    ]


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_in_bf16_each_token_comes_from_the_models_own_logits(weights):
    model, logits = tiny("llama"), []
    model.generation_config.eos_token_id = None
    use_row_attention(model.to(weights))
    with model.lm_head.register_forward_hook(lambda *given: logits.append(given[2][0, 0])):  # noqa: SIM117
        with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
            ((reply, _),) = sample_groups(model, [PROMPTS[0]], [[0]], count=2, max_new_tokens=9)
    expected = model.float()(torch.tensor([PROMPTS[0] + reply])).logits[0, 4:-1]
    assert logits[0].dtype == torch.bfloat16 and (torch.stack(logits) - expected).norm() < 0.05 * expected.norm()


def plain_groups(model, count, length):
    return [
        [draw_plainly(model, p, s, n, length, 1.0) for n in range(count)] for p, s in zip(PROMPTS, SEEDS, strict=True)
    ]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_5_text", "granitemoehybrid", "gpt_oss"])
def test_one_recorded_step_serves_later_tokens_and_other_replies(family, monkeypatch, capsys):
    expected = plain_groups(model := tiny(family), 3, 20)
    tokens_fed(model)
    replays = replay_traces(monkeypatch)
    assert sample_groups(model, PROMPTS, SEEDS, count=3, max_new_tokens=20, max_replies=6) == expected
    assert len(replays) <= 3 and sum(replays) > 30 and "Sampling is" not in capsys.readouterr().out


@pytest.mark.parametrize("stop", ["token", "string"])
def test_states_do_not_run_ahead_of_a_reply_that_stops_between_two_reads(stop, monkeypatch):
    tokenizer = byte_tokenizer()
    model = tiny("qwen3_5_text", len(tokenizer))
    first = draw_plainly(model, [4, 5], [0], 0, 30, 1.0)
    end = next(at for at in range(2, 8) if tokenizer.decode(first[at]).isascii())
    context = [4, 5, *first[: end + 1], 6]
    expected = draw_plainly(model, context, [0], 0, 4, 1.0, turn=1)
    seen = tokens_fed(model)
    replay_traces(monkeypatch)
    stops = {"stop_tokens": [first[end]]} if stop == "token" else {"stop_strings": [tokenizer.decode(first[end])]}
    sampler = Sampler(model, [[4, 5]], [[0]], count=1, max_new_tokens=12, tokenizer=tokenizer, **stops)
    sampler.go_on(*sampler.run(), context)
    assert sampler.run()[0].tokens[:4] == expected and max(seen) == (2 if stop == "token" else len(context))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replays_see_the_newest_weights(lora, dtype, monkeypatch):
    tokens_fed(model := tiny("llama"))
    if lora:
        pytest.importorskip("peft")
        config = lora_config(model, None, r=2, lora_alpha=2, init_lora_weights=False)
        add_adapters(model, config, None, revision=None, seed=0)
    model.eval().generation_config.eos_token_id, replays = [], replay_traces(monkeypatch)

    def errors(sampler):
        (reply,) = sampler.run()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            logits = model(torch.tensor([reply.context + reply.tokens])).logits[0, len(reply.context) - 1 : -1]
        return (logits.log_softmax(-1)[range(9), reply.tokens] - torch.tensor(reply.logprobs)).abs().mean()

    def update():
        for weight in model.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.2 * weight.requires_grad)

    options = {"count": 1, "max_new_tokens": 9, "max_replies": 1}
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):  # its own cache keeps the first weights' casts
        model(torch.tensor([[4]]))
        for _ in range(2):
            sampler = Sampler(model, PROMPTS[:2], SEEDS[:2], **options)
            assert errors(sampler) < (1e-4 if dtype == torch.float32 else 0.1)
            update()
    if dtype == torch.float32:  # then even an old graph has no copy of them
        assert errors(sampler) < 1e-4
    assert len(replays) == 2


def test_128_replies_of_up_to_512_tokens_need_few_shapes(monkeypatch):
    def run_again(step):
        result = step()
        return lambda: result.copy_(step()), result

    config = tiny_config("llama", 200, num_hidden_layers=1, hidden_size=8, max_position_embeddings=1024)
    tokens_fed(model := transformers.AutoModelForCausalLM.from_config(config).eval())
    replays = replay_traces(monkeypatch, run_again)
    prompts = [[4] * (20 + 7 * at) for at in range(16)]
    groups = sample_groups(model, prompts, [[at] for at in range(16)], count=8, max_new_tokens=512)
    lengths = {len(reply) for group in groups for reply in group}
    assert len(lengths) > 80 and max(lengths) == 512 and len(replays) <= 12 and sum(replays) >= 511


@pytest.mark.parametrize("fault", ["reads", "counts"])
def test_a_step_that_cannot_be_replayed_runs_plainly_and_says_so_once(fault, monkeypatch, capsys):
    expected = plain_groups(model := tiny("llama"), 2, 10)
    tokens_fed(model)

    def with_a_stale_result(step):
        return lambda: None, record_trace(step)[1]

    if fault == "reads":
        model.model.norm.register_forward_hook(lambda _, inputs, output: output if output.sum().item() else None)
    replays = replay_traces(monkeypatch, record_trace if fault == "reads" else with_a_stale_result)
    for _ in range(2):
        assert sample_groups(model, PROMPTS, SEEDS, count=2, max_new_tokens=10) == expected
    assert sum(replays) <= 1 and capsys.readouterr().out.count("cannot be replayed") == 1


@pytest.mark.parametrize(("family", "works"), [("mistral", True), ("gpt_oss", True), ("mistral", False)])
def test_flash_attention_reads_the_pages_if_it_passes_its_check(family, works, monkeypatch, capsys):
    tokens_fed(model := tiny(family))
    model.generation_config.eos_token_id = []
    for name, weight in model.named_parameters():
        weight.data *= 1 if weight.ndim == 1 else 0.5
        weight.data += 2 * name.endswith("sinks")
    tables = use_paged_flash(monkeypatch, lambda table: table if works else table.flip(1))
    sampler = Sampler(model, [[5, 6, 7] * 84, [8, 9] * 130], [[0], [1]], count=2, max_new_tokens=10)
    with torch.autocast("cpu", torch.float16):
        replies = sampler.run(at_least=4)
    for reply in replies:
        logits = model(torch.tensor([reply.context + reply.tokens])).logits[0, -11:-1]
        assert reply.logprobs == pytest.approx(logits.log_softmax(-1)[range(10), reply.tokens].tolist(), abs=0.02)
    assert capsys.readouterr().out.count("cannot read pages") == (not works)
    assert len(tables) == (2 + 2 * 9 if works else 1)
    assert not works or (tables[-1][2, 0] == tables[-1][3, 0] and tables[-1][2, 1] != tables[-1][3, 1])


class Generating(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits.square().mean()

    def generate(self, prompts, seeds):
        return sample_groups(self.model, prompts, seeds, count=2, max_new_tokens=4, synced=True)


def sample_sharded():
    rank, _, device = rl.ddp_setup()
    stock = tiny("lfm2")
    expected, mine = plain_groups(stock, 2, 4), slice(0, 2) if rank else slice(4, 5)
    use_row_attention(model := copy.deepcopy(stock))
    register_fsdp_forward_method(net := rl.shard(Generating(model), device), "generate")
    layer, were_sharded = model.model.layers[1], []
    layer.register_forward_hook(lambda *_: were_sharded.append(is_sharded(layer.self_attn.q_proj.weight)))
    replays = replay_traces(pytest.MonkeyPatch())
    for fits in (True, False):
        weights.spare_bytes = lambda _, fits=fits: 10**9 if fits or rank else 1000  # one rank is enough to refuse
        were_sharded.clear()
        replays.clear()
        assert net.generate(PROMPTS[mine], SEEDS[mine]) == expected[mine]
        assert set(were_sharded) == {not fits} and all(map(is_sharded, layer.parameters()))
        assert (sum(replays) > 1) == fits  # a graph must hold no collective
        assert net.generate(PROMPTS[:rank], SEEDS[:rank]) == expected[:rank]  # a rank may have no prompt
        for one in (net, Generating(stock)):
            one(torch.tensor([PROMPTS[0]])).backward()
        assert were_sharded[-1]
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


def test_under_fsdp_the_layers_are_gathered_once_if_they_fit():
    on_ranks(2, sample_sharded)


def test_the_probe_for_generate_knows_a_cache_that_counts_padding():
    assert has_good_cache(tiny("bloom")) and has_good_cache(tiny("llama")) and not has_good_cache(tiny("roberta"))


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize(
    "options",
    [{"top_k": 4}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.8, "repetition_penalty": 2.0}, {"repetition_penalty": 3.0}],
)
def test_the_draw_is_limited_as_transformers_limits_it_and_each_token_has_its_log_probability(family, options):
    tokens_fed(model := tiny(family))
    limits = [
        transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0)),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(options.get("top_k", 99)),
        transformers.TopPLogitsWarper(options.get("top_p", 1.0)),
    ]
    sampler = Sampler(model, PROMPTS[:3], SEEDS[:3], count=1, max_new_tokens=12, temperature=0.8, **options)
    for reply in sampler.run(at_least=3):
        row = torch.tensor([reply.context + reply.tokens])
        logits = model(row).logits[0, len(reply.context) - 1 : -1].detach()
        expected = (logits / 0.8).log_softmax(-1)[range(len(logits)), reply.tokens]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        for at, uniform in enumerate(np.random.RandomState([*SEEDS[reply.prompt], 0]).random_sample(len(logits))):
            scores = transformers.LogitsProcessorList(limits)(row[:, : len(reply.context) + at], logits[at][None])
            assert reply.tokens[at] == (scores.softmax(-1).cumsum(-1) <= uniform).sum()


def test_mistakes_are_named():
    model, options = tiny("llama"), {"count": 1, "max_new_tokens": 2}
    for prompts, more, named in (
        ([[]], {}, "after 0 tokens"),
        ([[4, 5]], {"max_length": 2}, "after 2 tokens"),
        ([[4], [5]], {}, "a seed for each"),
        ([[4]], {"top_p": 0}, "top_p"),
        ([[4]], {"stop_strings": ["a"]}, "needs the tokenizer"),
    ):
        with pytest.raises(UsageError, match=named):
            sample_groups(model, prompts, [[0]], **options, **more)
    sampler = Sampler(model, [[4]], [[0]], **options)
    (reply,) = sampler.run()
    assert not sampler.run()
    with pytest.raises(UsageError, match="the last call of run"):
        sampler.go_on(reply, [4, 5])
