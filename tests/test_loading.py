"""A model loads as what it is, or is refused, and takes no more memory than it must."""

import dataclasses
import json
import platform
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from chat_cases import FAULTS
from launch import CAUSAL_LM, CLASSIFY, GENERATE, LOMO, on_ranks, refused, train, weights
from lora_cases import assert_exports_agree, base_of
from releases import RELEASED
from safetensors.torch import save_file
from text_cases import prepare_case
from tiny import byte_tokenizer, save_tiny, tiny_config, tiny_llama, write_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode

import rawloop as rl
from rawloop import run
from rawloop.models import loading
from rawloop.models.lazy_experts import stack_later
from rawloop.recipes.causal_lm import Args, Loss
from rawloop.run import apply_model_flags, load_named
from rawloop.text import use_row_attention

CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification


@pytest.fixture
def flags(translate_flags, tmp_path):
    return prepare_case("causal_lm", translate_flags, tmp_path)[1] | {"max_steps": 3}


def change_one_weight(folder, ending):
    (file,), tensors = folder.glob("*model.safetensors"), {k: v.clone() for k, v in weights(folder).items()}
    tensors[name := max(name for name in tensors if name.endswith(ending))] *= 1.1
    file.unlink()
    save_file(tensors, file, {"format": "pt"})
    return name


@pytest.mark.parametrize("quantised", [False, True])
def test_an_adapter_is_refused_on_another_base_but_not_on_its_own_in_16_bits(quantised, flags, tmp_path):
    pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    train(CAUSAL_LM, flags := flags | {"lora_r": 4, "load_in_4bit": quantised})
    base, adapter = flags["model_name_or_path"], flags["output_dir"] / "adapter"
    CAUSAL.from_pretrained(base).bfloat16().save_pretrained(base)
    run.load_named(CAUSAL, str(adapter), "model_name_or_path")
    name = change_one_weight(base, "up_proj.weight")
    assert f"another base model than {base} is now: {name}" in refused(
        GENERATE, {"model_name_or_path": adapter, "prompt": "ba"}
    )
    assert name in refused(CAUSAL_LM, flags | {"model_name_or_path": adapter, "output_dir": tmp_path / "more"})


def test_a_video_adapter_is_refused_on_another_transformer(tmp_path):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")

    from rawloop import video
    from rawloop.recipes.video_diffusion import Args

    base = shutil.copytree(RELEASED / "inputs/wan", tmp_path / "wan")
    model = diffusers.WanTransformer3DModel.from_pretrained(base / "transformer")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["to_q"]))
    model.peft_config["default"].base_model_name_or_path = str(base)
    adapter = rl.save_checkpoint(tmp_path / "run", 1, model)
    args = Args(
        model_name_or_path=str(base),
        data_path=str(RELEASED / "inputs/clips.csv"),
        pretrained_transformer_path=str(adapter),
    )
    rules = video.wan.Rules(4, model.config.in_channels, 1.0, 1000)
    going_on = dataclasses.replace(args, lora_r=2)
    run.add_lora(model := video.load_transformer(going_on, rules), going_on, torch.device("cpu"), torch.float32)
    assert model.peft_config["default"].base_model_name_or_path == str(base)
    change_one_weight(base / "transformer", "to_k.weight")
    with pytest.raises(rl.UsageError, match=r"another base model.*to_k"):
        video.load_transformer(args, rules)


def test_a_checkpoint_whose_base_was_trained_too_loads_with_that_base(flags):
    pytest.importorskip("peft")
    train(
        LOMO, flags | {"lora_r": 4, "per_device_train_batch_size": 7, "mixed_precision": None, "max_new_tokens": None}
    )
    model = run.load_named(CAUSAL, str(flags["output_dir"] / "checkpoint-3"), "model_name_or_path")
    torch.testing.assert_close(model.state_dict(), weights(flags["output_dir"] / "model"))


def test_a_damaged_export_is_refused_and_one_that_was_saved_over_loads(tmp_path):
    model = CAUSAL.from_pretrained(save_tiny(tmp_path / "start", "llama"))
    run.export_model(tmp_path, model)
    file = tmp_path / "model/model.safetensors"
    file.write_bytes((whole := file.read_bytes())[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(rl.UsageError, match=r"model\.safetensors is damaged"):
        run.load_named(CAUSAL, str(file.parent), "model_name_or_path")
    model.bfloat16().save_pretrained(file.parent)
    assert run.load_named(CAUSAL, str(file.parent), "model_name_or_path").dtype == torch.bfloat16


def test_a_head_is_kept_by_position_only_for_classes_that_are_numbers(tmp_path):
    folder = save_tiny(tmp_path, "bert", CLASSIFIER, id2label={0: "POSITIVE", 1: "NEGATIVE"})

    def head(*names, **options):
        config = transformers.AutoConfig.from_pretrained(folder, id2label=dict(enumerate(names)))
        return loading.load_model(CLASSIFIER, str(folder), config, **options).classifier.weight

    trained = weights(folder)["classifier.weight"]
    assert torch.equal(head("0", "1", may_be_new=False), trained)
    assert torch.equal(head("negative", "positive", may_be_new=False), trained.flip(0))
    assert not (head("bad", "good")[:, None] == trained).any()
    with pytest.raises(rl.UsageError, match=r"has not learnt the class bad.*POSITIVE, NEGATIVE"):
        head("bad", "good", may_be_new=False)


def bytes_of_frozen_matrices(folder, dtype, fsdp):
    _, _, device = rl.ddp_setup()
    args = Args(model_name_or_path=str(folder), data_path="rows", lora_r=2, fsdp=fsdp)
    model = run.from_pretrained(CAUSAL, args, **run.load_options(args))
    run.add_lora(model, args, device, dtype)
    if fsdp:
        rl.shard(model, device, compute_dtype=dtype)
    assert {w.element_size() for w in model.parameters() if w.ndim > 1 and not w.requires_grad} == {2}


@pytest.mark.parametrize(("precision", "fsdp"), [("bf16", False), ("bf16", True), ("fp16", False)])
def test_an_fp16_base_stays_in_16_bits_and_is_merged_into_as_it_is_stored(precision, fsdp, flags):
    pytest.importorskip("peft")

    base = flags["model_name_or_path"]
    CAUSAL.from_pretrained(base).half().save_pretrained(base)
    on_ranks(1, bytes_of_frozen_matrices, base, torch.bfloat16 if precision == "bf16" else torch.float16, fsdp)
    flags |= {"lora_r": 4, "mixed_precision": precision, "fsdp": fsdp, "eval_data_path": flags["data_path"]}
    train(CAUSAL_LM, flags | {"max_new_tokens": 2, "max_steps": 4, "stop_after_step": 2})
    train(CAUSAL_LM, flags | {"max_new_tokens": 2, "max_steps": 4})
    assert_exports_agree(flags, base_of(flags))


def load_own_experts(folder, lora_r):
    rank, _, device = rl.ddp_setup()
    args = Args(model_name_or_path=str(folder), data_path="rows", fsdp=True, lora_r=lora_r)
    model = run.from_pretrained(CAUSAL, args, **run.load_options(args))
    run.add_lora(model, args, device, torch.bfloat16)
    use_row_attention(model)
    stacks = [weight for weight in model.parameters() if weight.ndim == 3]
    rl.shard(Loss(model), device, compute_dtype=torch.bfloat16)
    assert len(stacks) == 4 and all(stack.pending for stack in stacks)  # none of them was ever filled
    expected = [weight for weight in CAUSAL.from_pretrained(folder).parameters() if weight.ndim == 3]
    for layer in model.model.layers:
        experts = layer.mlp.experts.get_base_layer() if lora_r else layer.mlp.experts
        for shard in (experts.gate_up_proj, experts.down_proj):
            assert torch.equal(shard.to_local().bfloat16(), expected.pop(0).chunk(2)[rank])


@pytest.mark.parametrize("lora_r", [0, 2])
def test_under_fsdp_a_rank_stacks_only_its_own_experts(lora_r, tmp_path):
    if lora_r:
        pytest.importorskip("peft")
    save_tiny(tmp_path, "mixtral", num_local_experts=3)
    CAUSAL.from_pretrained(tmp_path).bfloat16().save_pretrained(tmp_path)
    on_ranks(2, load_own_experts, tmp_path, lora_r)


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: weight.detach()[1].zero_(),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach().to("cpu").mul_(2),
        lambda weight: setattr(weight, "data", weight.data.double()),
        lambda weight: torch.ones(1) @ weight.transpose(1, 2).sum().view(1),
        lambda weight: torch.autograd.grad(weight.transpose(1, 2).square().sum(), weight),
        lambda weight: torch.cat([weight, weight]),
    ],
)
def test_a_late_stack_is_an_ordinary_one_to_any_other_use(use):
    def stacked():
        return torch.nn.Parameter(torch.cat([torch.stack([*half]) for half in parts], dim=1))

    parts = torch.randn(2, 3, 4, 5)
    with stack_later():
        late = stacked()
    assert late.pending
    torch.testing.assert_close(use(late), use(plain := stacked()))
    torch.testing.assert_close(late + 0, plain + 0)


class Widenings(TorchDispatchMode):
    seen = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten._to_copy.default and args[0].dtype == torch.uint8:
            self.seen += result.is_floating_point()
        return result


def resume_8_bit_state(folder):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    from rawloop.muon_and_8bit import _new_state

    _, _, device = rl.ddp_setup()
    net = rl.shard(torch.nn.Linear(512, 8), device)
    before, after = (rl.adamw_8bit(rl.decay_param_groups(net, 0), lr=1e-2) for _ in range(2))
    net(torch.randn(4, 512)).square().sum().backward()
    before.step()
    rl.save_checkpoint(folder, 1, net, before)
    with Widenings() as widenings:
        rl.load_checkpoint(folder, net, after)
    assert not widenings.seen and after.state[net.weight]["exp_avg"].dtype == torch.uint8
    torch.testing.assert_close(after.state[net.weight], before.state[net.weight], atol=0, rtol=0)

    # An offloaded shard lies on the host while its mesh is of another device, here one that holds no values.
    torch.meta = torch.cpu  # from 2.14, torch asks the module of a mesh's device how many there are
    empty = DTensor.from_local(
        torch.empty(8, 512, device="meta"), DeviceMesh("meta", [0], _init_backend=False, _rank=0), [Shard(0)]
    )
    state = _new_state(torch.zeros_like(empty, device="cpu"))
    assert {value.to_local().device.type for name, value in state.items() if name != "step"} == {"cpu"}


def test_8_bit_state_is_never_widened_and_lies_where_its_weights_do(tmp_path):
    pytest.importorskip("bitsandbytes")
    on_ranks(1, resume_8_bit_state, tmp_path)


def freed_by_qlora(folder):
    """In the heap, the last tensor would keep those before it from being given back."""

    def resident():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    torch.ones(2**22).sum()  # freeing this raises glibc's threshold, as loading a model does
    args = Args(model_name_or_path=str(folder), data_path="rows", lora_r=2, load_in_4bit=True)
    run.add_lora(CAUSAL.from_pretrained(folder), args, torch.device("cpu"), torch.float32)
    before, tensors = resident(), [torch.ones(2**20) for _ in range(41)]
    del tensors[:-1]
    assert resident() - before < 40e6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_qlora_on_a_cpu_gives_freed_tensors_back(tmp_path):
    pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    on_ranks(1, freed_by_qlora, save_tiny(tmp_path, "llama"))


@pytest.mark.parametrize(("script", "added"), [(CAUSAL_LM, "used"), (CAUSAL_LM, "pad"), (CLASSIFY, "pad")])
def test_the_embeddings_grow_for_added_tokens(script, added, tmp_path):
    start, tokenizer = save_tiny(tmp_path / "start", "llama"), byte_tokenizer()
    tokenizer.add_tokens(["<new>"]) if added == "used" else tokenizer.add_special_tokens({"pad_token": "<new pad>"})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "ba <new>" + " be" * n, "label": n % 2} for n in range(4)])
    flags = {"model_name_or_path": start, "tokenizer_name": tmp_path / "tokenizer", "data_path": rows, "max_steps": 2}
    flags |= {"eval_data_path": rows, "learning_rate": 0, "output_dir": tmp_path / "run"}
    assert f"the embeddings grow from {len(tokenizer) - 1} to {len(tokenizer)}" in train(
        script, flags | {"stop_after_step": 1}
    )
    assert "after step 1" in train(script, flags)
    before, after = (weights(folder)["model.embed_tokens.weight"] for folder in (start, tmp_path / "run/model"))
    assert torch.equal(after[:-1], before) and transformers.AutoConfig.from_pretrained(
        tmp_path / "run/model"
    ).vocab_size == len(after)


def test_a_config_and_a_tokenizer_make_a_new_model(tmp_path):
    tiny_config("gpt2", 400, num_hidden_layers=3).save_pretrained(tmp_path / "config")
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    flags = {"config_name": tmp_path / "config", "data_path": FAULTS / "late-field.jsonl", "max_steps": 1}
    assert "--config_name needs --tokenizer_name" in refused(CAUSAL_LM, flags)
    train(CAUSAL_LM, flags | {"tokenizer_name": tmp_path / "tokenizer", "output_dir": tmp_path / "run"})
    assert json.loads((tmp_path / "run/model/config.json").read_text())["n_layer"] == 3


def test_a_bare_tokenizer_file_such_as_kogpt2s_keeps_its_own_rules_and_special_tokens(tmp_path):
    bpe = Tokenizer(
        models.BPE({token: at for at, token in enumerate(["<s>", "</s>", "<usr>", "<pad>", "▁", "가"])}, [])
    )
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    bpe.save(str(tmp_path / "tokenizer.json"))
    tiny_config("gpt2", 6, bos_token_id=0, eos_token_id=1, pad_token_id=3).save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token == "<|endoftext|>"
    tokenizer = load_named(transformers.AutoTokenizer, str(tmp_path), "model_name_or_path")
    assert (tokenizer.eos_token, tokenizer.pad_token, len(tokenizer), tokenizer("가")["input_ids"]) == (
        "</s>",
        "<pad>",
        6,
        [4, 5],
    )


@pytest.mark.parametrize(("share", "recomputed"), [(0, []), (0.5, [1, 0]), (1, [3, 2, 1, 0])])
def test_recompute_share_recomputes_the_first_layers(share, recomputed):
    model, calls = tiny_llama(num_hidden_layers=4), []
    apply_model_flags(model, Args(recompute_share=share))
    loss = model(torch.tensor([[4, 5]]), use_cache=False).logits.sum()
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.register_forward_pre_hook(lambda *_, number=number: calls.append(number))
    loss.backward()
    assert calls == recomputed
