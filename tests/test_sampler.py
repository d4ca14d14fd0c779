"""The sampler against replies that are drawn one at a time, with no cache and no batch."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from plain_sampling import draw_plainly
from tiny import byte_tokenizer, tiny_config
from torch._subclasses import FakeTensorMode

from rawloop import UsageError
from rawloop.sampling import kv_cache as decoding
from rawloop.text import Sampler, sample_groups, use_row_attention

LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4}
FAMILIES = {
    "llama": {"num_key_value_heads": 1},
    "gpt2": {},
    "mistral": {"sliding_window": 3},
    "gemma2": {"attn_logit_softcapping": 0.3, "sliding_window": 4, "query_pre_attn_scalar": 1},
    "deepseek_v3": LATENT | {"head_dim": 8},  # its values are of another size than its keys
    "bloom": {},  # it has no row attention
    "mamba": {},  # nor have these two, and with their caches they get a padded batch wrong
    "roberta": {"is_decoder": True, "use_cache": True},
}
PADDED = ("bloom", "mamba", "roberta")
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
    assert family in ("mamba", "roberta") or sum(seen[1:]) == sum(lengths) - len(lengths)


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


def test_a_prompts_keys_are_held_once_for_its_group():
    tokens_fed(model := tiny("llama"))
    sampler = Sampler(model, [[7] * 128], [[0]], count=16, max_new_tokens=8)
    while sampler.run():
        pass
    held = sum(t.numel() for cache in (sampler.decoder.prompts, sampler.decoder.own) for t in cache.tensors.values())
    assert 0 < held / (2 * 2 * 16) <= 128 + 16 * decoding.PLACES_AT_ONCE < 16 * 128


def next_context(prompt, number, context, tokens):
    """Most go on. Others lose the start of their reply, the end of the prompt or all, or gain nothing."""
    whole = context + tokens
    return [[*whole, 5, 6], context + tokens[1:] + [4], [*context[:-1], 11, *tokens], [12, 13], whole[:-1]][
        (prompt + number) % 5
    ]


@pytest.mark.parametrize(("max_replies", "at_least"), [(100, 1), (7, 4)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_goes_on_after_any_context(family, max_replies, at_least):
    model, expected, found = tiny(family), {}, {}
    for at, number in np.ndindex(5, 3):
        context = PROMPTS[at]
        for turn in range(1 + (at + number) % 3):
            expected[at, number, turn] = tokens = draw_plainly(model, context, SEEDS[at], number, 6, 1.0, turn)
            context = next_context(at + turn, number, context, tokens)
    tokens_fed(model)
    sampler = Sampler(model, PROMPTS, SEEDS, count=3, max_new_tokens=6, max_replies=max_replies)
    while stopped := sampler.run(at_least=at_least):
        for reply in stopped:
            found[reply.prompt, reply.number, reply.turn] = reply.tokens
            assert reply.is_cut == (reply.tokens[-1] not in (2, 3))
            if reply.turn < (reply.prompt + reply.number) % 3:
                sampler.go_on(reply, next_context(reply.prompt + reply.turn, reply.number, reply.context, reply.tokens))
    assert found == expected


def test_going_on_computes_only_the_new_tokens_and_ends_at_max_length():
    seen = tokens_fed(model := tiny("llama"))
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


@pytest.mark.skipif(torch.__version__ < "2.11", reason="fake tensors lack that product")
def test_on_cuda_scores_are_a_16_bit_product_with_an_fp32_result():
    with FakeTensorMode():
        left, right = (torch.empty(2, 3, *shape, dtype=torch.bfloat16, device="cuda") for shape in ((4, 5), (5, 6)))
        product = decoding._product(left, right)
    assert (product.shape, product.dtype) == ((2, 3, 4, 6), torch.float32)


@pytest.mark.parametrize("family", ["llama", "mamba"])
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
        ([[4]], {"stop_strings": ["a"]}, "needs the tokenizer"),
    ):
        with pytest.raises(UsageError, match=named):
            sample_groups(model, prompts, [[0]], **options, **more)
    sampler = Sampler(model, [[4]], [[0]], **options)
    (reply,) = sampler.run()
    assert not sampler.run()
    with pytest.raises(UsageError, match="the last call of run"):
        sampler.go_on(reply, [4, 5])
