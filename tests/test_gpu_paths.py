"""What decides whether a GPU works and is quick, as far as a CPU can see it: types, strides and choices of kernel."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from family_cases import EXPERTS, seq2seq_case, summed_loss
from tiny import tiny_config
from torch.overrides import TorchFunctionMode

import rawloop as rl
from rawloop.loss import _add_product_in_fp32
from rawloop.models.training_mode import start_training
from rawloop.text import continue_prompts, may_skip_weights, output_head, sample_groups, use_row_attention

TOKENS = [torch.arange(3, 40), torch.arange(9, 20)]
BATCH = rl.pack({"input_ids": TOKENS, "labels": TOKENS}, [0, 1])


class Calls(TorchFunctionMode):
    """Keeps `describe(*arguments)` for each call of the functions with this in their name."""

    def __init__(self, name, describe):
        super().__init__()
        self.name, self.describe, self.seen = name, describe, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.name in getattr(function, "__name__", ""):
            self.seen.add(self.describe(*args))
        return function(*args, **kwargs or {})


def decoder(family="llama", **options):
    return transformers.AutoModelForCausalLM.from_config(tiny_config(family, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_16_bit_base_beside_fp32_weights_is_probed_and_generates_without_autocast(dtype):
    model = decoder()
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "embed" not in name:  # so the model's first weight does not show its type
            weight.requires_grad_(False).data = weight.data.to(dtype)
    assert use_row_attention(model) and output_head(model).is_linear() and not may_skip_weights(model)
    with torch.autocast("cpu", dtype):
        expected = model.generate(torch.tensor([[4, 5]]), max_new_tokens=3)[:, 2:].tolist()
    assert continue_prompts(model, [[4, 5]], max_new_tokens=3) == expected
    assert sample_groups(model, [[4, 5]], [[0]], count=1, max_new_tokens=3, temperature=0) == [expected]


@pytest.mark.parametrize("family", ["llama", "roberta"])  # flat rows, and padded ones
def test_cudnn_gets_no_attention_whose_shape_changes(family):
    model = decoder(family, is_decoder=True) if family == "roberta" else decoder()
    torch.backends.cuda.enable_cudnn_sdp(True)
    with Calls("scaled_dot_product", lambda *_: torch.backends.cuda.cudnn_sdp_enabled()) as calls:
        continue_prompts(model, [[4, 5]], max_new_tokens=2)
        sample_groups(model, [[4, 5]], [[0]], count=2, max_new_tokens=2)
        assert torch.backends.cuda.cudnn_sdp_enabled()
        assert use_row_attention(model) == (family == "llama")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        summed_loss(model, output_head(model), BATCH).backward()
    assert calls.seen == {False}


def test_t5s_masks_have_the_last_stride_that_fused_kernels_need():
    model, collate, _, _ = seq2seq_case("t5")
    head = output_head(model)
    use_row_attention(model)
    with Calls("scaled_dot_product", lambda q, k, v, mask, *_: None if mask is None else mask.stride(-1)) as calls:
        summed_loss(model, head, collate(range(7)))
    assert calls.seen - {None} == {1}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])  # the second has biases and transposed matrices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_experts_follow_autocast(family, dtype):
    model = decoder(family, **EXPERTS | {"num_experts_per_tok": 4})  # all of them, so that rounding reroutes nothing
    stock, head = copy.deepcopy(model), output_head(model)
    stock.set_experts_implementation("eager")
    start_training(model, dropout=False)
    with Calls("grouped_mm", lambda rows, matrices, *_: (rows.dtype, matrices.dtype)) as calls:  # noqa: SIM117
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            ours = summed_loss(model, head, BATCH)
    assert calls.seen == {(dtype, dtype)} and "rawloop" not in model.config.to_json_string(use_diff=False)
    theirs = sum(F.cross_entropy(stock(row[None]).logits[0, :-1], row[1:], reduction="sum") for row in TOKENS)
    (ours + theirs).backward()
    for mine, expected in zip(model.parameters(), stock.parameters(), strict=True):
        assert (mine.grad - expected.grad).norm() <= max(1e-4, 16 * torch.finfo(dtype).eps) * expected.grad.norm()


@pytest.mark.skipif(torch.__version__ < "2.11", reason="fake tensors lack that product")
def test_on_cuda_the_heads_fp16_gradient_is_a_16_bit_product_with_an_fp32_result(monkeypatch):
    monkeypatch.setattr(rl.loss, "_has_cublas", lambda tensor: True)
    with Calls("mm", lambda *tensors: (tensors[-2].dtype, tensors[-1].dtype)) as calls:
        left, right = (torch.empty(shape, dtype=torch.float16, device="meta") for shape in ((5, 3), (3, 4)))
        total = _add_product_in_fp32(_add_product_in_fp32(None, left, right), left, right)
    assert (total.shape, total.dtype) == ((5, 4), torch.float32) and calls.seen == {(torch.float16, torch.float16)}


def test_a_draw_that_rounds_up_to_one_picks_no_impossible_token():
    seed, place = 285196, 73
    assert np.float32(np.random.RandomState([seed, 0]).random_sample(place + 1)[place]) == 1
    model = decoder()
    model.generation_config.eos_token_id = None
    model.lm_head.register_forward_hook(lambda _, args, logits: logits.index_fill(-1, torch.tensor([49]), -torch.inf))
    ((reply,),) = sample_groups(model, [[4]], [[seed]], count=1, max_new_tokens=place + 1)
    assert reply[place] == 48
