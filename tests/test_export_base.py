"""An export is its base's folder with the trained tensors in it, and its card's code loads it."""

import json
import re
import shutil

import pytest
import torch
import transformers
from launch import CAUSAL_LM, train
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, save_tiny, tiny_config, write_jsonl

import rawloop as rl
from rawloop import run
from rawloop.models import loading
from rawloop.models.named_models import CONTENTS, describe_models
from rawloop.recipes.causal_lm import Args

peft = pytest.importorskip("peft")
CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
TOKENS = torch.tensor([[1, 5, 9, 70, 3]])
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 14}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN |= {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32}
GEMMA4 |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 400}
SEEING = {
    "qwen3_5": (QWEN, QWEN_TOWER),
    "qwen3_5_moe": (QWEN | EXPERTS, QWEN_TOWER),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 32}, TOWER),
    "gemma3": ({}, TOWER),
    "gemma4": (GEMMA4, TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
}
NOT_THE_MODEL = ["pytorch_model.bin", "onnx/model.onnx", "model.gguf", "original/consolidated.pth", ".env"]
NOT_THE_MODEL += ["consolidated.safetensors", "train.jsonl", "secrets.json", "my_config.json", "notes.py", "README.md"]


def tensors(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())


def assert_same_config(folder, base):
    """But for the type, and for settings that are repeated under the names that transformers 4 knows."""
    both = [re.sub("bfloat16|float32", "", (one / "config.json").read_text()) for one in (folder, base)]
    older = ("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor")
    first, second = (json.loads(text, object_hook=lambda part: part | dict.fromkeys(older)) for text in both)
    assert first == second


def save_base(folder, family, tied=False):
    """A base as they are published: in bf16 and in shards, with a draft head that transformers does not load."""
    tokenizer, (text, tower) = byte_tokenizer(), SEEING[family]
    text = TEXT | text | {"vocab_size": 320, "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, tie_word_embeddings=tied)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).bfloat16()
    model.save_pretrained(folder, max_shard_size="30KB")
    tokenizer.save_pretrained(folder)
    draft = {"mtp.fc.weight": torch.randn(32, 64), "mtp.head.weight": torch.randn(320, 32)}
    save_file({name: tensor.bfloat16() for name, tensor in draft.items()}, folder / "model-mtp.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    index["weight_map"] |= dict.fromkeys(draft, "model-mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 14}')
    return folder


def tuned(base, kind=CAUSAL, *, added=0, labels=None, **flags):
    """Return a model as a recipe loads it, with all that it trains changed, and its run's settings."""
    args = Args(model_name_or_path=str(base), data_path="rows", **flags)
    config = run.from_pretrained(transformers.AutoConfig, args)
    config.get_text_config().vocab_size += added
    config.num_labels = labels or config.num_labels
    model = loading.load_model(kind, str(base), config, **run.load_options(args))
    run.add_lora(model, args, torch.device("cpu"), torch.float32)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    for layer in model.modules():
        if hasattr(layer, "scalar_embed_scale"):  # Gemma rounds it to the type that it was loaded in
            layer.embed_scale = torch.tensor(layer.scalar_embed_scale)
    settings = {"model_name_or_path": str(base)}
    return model.eval(), settings | {CONTENTS: describe_models(settings)}


def export(folder, model, settings, dtype=None):
    form = {"dtype": dtype, "shard_bytes": 10**9}
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.get("tokenizer_name") or model.name_or_path)
    run.export_model(run.Plan(folder, None, 0, 1, 0, 1, None, None, settings, export=form), model, tokenizer)
    return folder / "model"


def as_the_card_says(folder):
    (code,) = re.findall(r"^```python\n(.*?)^```$", (folder / "README.md").read_text(), re.S | re.M)
    code = code.replace("adapter.revision", "adapter.revision, dtype='float32'")  # to compare beyond bf16's rounding
    exec(code.replace('"."', repr(str(folder))), names := {})
    return names["model"].eval()


def assert_alike(loaded, model):
    torch.testing.assert_close(loaded(input_ids=TOKENS)[0], model(input_ids=TOKENS)[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("lora_r", [0, 2])
@pytest.mark.parametrize("family", SEEING)
def test_an_export_has_its_bases_architecture_and_every_tensor(family, lora_r, tmp_path):
    base = save_base(tmp_path / "base", family)
    model, settings = tuned(base, lora_r=lora_r)
    folder = export(tmp_path, model, settings)
    before, after = tensors(base), tensors(folder)
    assert {name: tensor.shape for name, tensor in after.items()} == {n: tensor.shape for n, tensor in before.items()}
    assert {tensor.dtype for tensor in after.values() if tensor.is_floating_point()} == {torch.float32}
    is_text_only = "ForCausalLM" in type(model).__name__
    for name in [name for name in before if re.search("mtp|visual|vision" if is_text_only else "mtp", name)]:
        assert torch.equal(after[name], before[name].float())
    assert_same_config(folder, base)
    assert (folder / "preprocessor_config.json").read_text() == '{"patch_size": 14}'

    for one in (folder, tmp_path / "adapter")[: 1 + bool(lora_r)]:
        assert_alike(loaded := as_the_card_says(one), model)
        assert config_of(base)["architectures"][0] in repr(loaded)
        assert_alike(loading.load_model(CAUSAL, str(one), None).eval(), model)
    fresh, _ = tuned(base, lora_r=lora_r)
    rl.load_checkpoint(one, fresh)
    assert_alike(fresh, model)


@pytest.mark.parametrize(
    ("family", "tied", "added", "flags"),
    [
        ("qwen3_5", True, 3, {}),
        ("qwen3_5", False, 3, {"lora_r": 2}),
        ("llama4", False, 3, {"lora_r": 2}),
        ("qwen3_5", True, 3, {"lora_r": 2}),
        ("qwen3_5", True, 0, {"lora_r": 2, "lora_target_modules": ("lm_head", "q_proj")}),
        ("qwen3_5", True, 0, {"lora_r": 2, "lora_modules_to_save": ("embed_tokens",)}),
    ],
)
def test_added_tokens_and_ties_hold_in_the_larger_model(family, tied, added, flags, tmp_path):
    base = save_base(tmp_path / "base", family, tied)
    model, settings = tuned(base, added=added, **flags)
    folder = export(tmp_path, model, settings)
    assert len(tensors(folder)["mtp.head.weight"]) == 320 + added
    for one in (folder, tmp_path / "adapter")[: 1 + bool(flags)]:
        assert_alike(as_the_card_says(one), model)
        assert_alike(loading.load_model(CAUSAL, str(one), None).eval(), model)


def test_an_adapter_loads_by_pefts_auto_class_and_goes_on_training(tmp_path):
    base = save_base(tmp_path / "base", "qwen3_5_moe")
    model, settings = tuned(base, lora_r=2)
    export(tmp_path, model, settings)
    assert_alike(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32), model)
    for number, (start, lora_r) in enumerate([("adapter", 2), ("adapter", 0), ("model", 2)]):
        model, settings = tuned(tmp_path / start, lora_r=lora_r)
        folder = export(tmp_path / str(number), model, settings)
        assert tensors(folder).keys() == tensors(base).keys()
        assert_alike(as_the_card_says(folder.with_name("adapter") if lora_r else folder), model)


def test_on_the_language_model_alone_peft_refuses_the_adapter_and_does_not_leave_it_at_zero(tmp_path):
    base = save_base(tmp_path / "base", "qwen3_5")
    export(tmp_path, *tuned(base, lora_r=2, lora_target_modules=("q_proj",)))
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), tmp_path / "adapter")


def test_under_fsdp_a_recipe_changes_only_the_layers_that_it_trained(tmp_path):
    base, rows = save_base(tmp_path / "base", "qwen3_5"), write_jsonl(tmp_path / "a.jsonl", [{"text": "ba be bi"}] * 4)
    flags = {"model_name_or_path": base, "data_path": rows, "eval_data_path": rows, "max_steps": 1, "num_samples": 0}
    flags |= {"lora_r": 4, "mixed_precision": "no", "learning_rate": 0.01, "output_dir": tmp_path / "run"}
    train(CAUSAL_LM, flags | {"fsdp": True, "export_dtype": "bf16", "max_shard_size": "20KB"}, ranks=2)
    before, after = tensors(base), tensors(tmp_path / "run/model")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert before.keys() == after.keys() and changed and all("language_model.layers" in name for name in changed)
    assert_same_config(tmp_path / "run/model", base)


@pytest.mark.parametrize("lora_r", [0, 2])
def test_a_new_head_changes_the_architecture_and_leaves_the_old_head_out(lora_r, tmp_path):
    base = save_tiny(tmp_path / "base", "llama", dropout=0.0)
    (base / "modules.json").write_text("[]")
    model, settings = tuned(base, CLASSIFIER, labels=3, lora_r=lora_r)
    folder = export(tmp_path, model, settings)
    assert tensors(folder).keys() ^ tensors(base).keys() == {"lm_head.weight", "score.weight"}
    assert not (folder / "modules.json").exists()
    assert_alike(as_the_card_says(tmp_path / "adapter" if lora_r else folder), model)


def test_neither_a_tied_copy_nor_a_removed_layer_comes_back_untrained(tmp_path):
    base = save_tiny(tmp_path / "base", "gpt2", dropout=0.0)
    stored = {name.removeprefix("transformer."): tensor.clone() for name, tensor in tensors(base).items()}
    save_file(stored | {"lm_head.weight": stored["wte.weight"].clone()}, base / "model.safetensors")
    model, settings = tuned(base)
    model.transformer.h, model.config.n_layer = model.transformer.h[:1], 1
    folder = export(tmp_path, model, settings)
    assert tensors(folder).keys() == {name for name in stored if not name.startswith("h.1.")}
    assert_alike(as_the_card_says(folder), model)


@pytest.mark.parametrize("fate", ["deleted", "changed"])
def test_a_base_that_did_not_last_costs_only_what_was_not_trained(fate, tmp_path, capsys):
    base = save_base(tmp_path / "base", "qwen3_5")
    model, settings = tuned(base)
    byte_tokenizer().save_pretrained(tmp_path / "words")
    if fate == "deleted":
        shutil.rmtree(base)
    else:
        save_file({"mtp.fc.weight": torch.ones(1), "mtp.head.weight": torch.ones(1)}, base / "model-mtp.safetensors")
    folder = export(tmp_path, model, settings | {"tokenizer_name": str(tmp_path / "words")})
    assert "changed or gone" in capsys.readouterr().out and "mtp.fc.weight" not in tensors(folder)
    assert_alike(as_the_card_says(folder), model)


def test_a_base_in_the_hubs_cache_is_taken_at_the_runs_commit_also_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (repo := tmp_path / "models--some--model").joinpath("refs").mkdir(parents=True)
    base = save_base(repo / "snapshots" / ("a" * 40), "qwen3_5")
    (repo / "refs/main").write_text(base.name)
    model, settings = tuned("some/model")
    (repo / "refs/main").write_text(save_base(repo / "snapshots" / ("b" * 40), "gemma3").name)
    folder = export(tmp_path / "run", model, settings | {"tokenizer_name": str(base)})
    assert tensors(folder).keys() == tensors(base).keys() and (folder / "preprocessor_config.json").exists()


def test_a_new_model_with_a_bases_config_takes_none_of_its_tensors(tmp_path):
    model = CAUSAL.from_config(transformers.AutoConfig.from_pretrained(base := save_base(tmp_path / "base", "qwen3_5")))
    folder = export(tmp_path, model.float().eval(), {"model_name_or_path": str(base), "tokenizer_name": str(base)})
    assert tensors(folder).keys() == model.state_dict().keys()
    assert_alike(as_the_card_says(folder), model)


def test_qlora_is_merged_into_the_unquantised_whole_model(tmp_path):
    pytest.importorskip("bitsandbytes")
    base = save_base(tmp_path / "base", "qwen3_5")
    folder = export(tmp_path, *tuned(base, lora_r=2, load_in_4bit=True))
    assert tensors(folder).keys() == tensors(base).keys()
    assert_alike(as_the_card_says(folder), as_the_card_says(tmp_path / "adapter"))


def test_only_the_files_that_a_loader_asks_for_are_copied(tmp_path):
    base = save_tiny(tmp_path / "base", "llama")
    model, settings = tuned(base)
    plain = {file.name for file in export(tmp_path / "plain", model, settings).iterdir()}
    code = {"own.py": "from .layers import Layer\n", "layers.py": "from . import own\nfrom .ops import x", "ops.py": ""}
    for name, text in (dict.fromkeys([*NOT_THE_MODEL, "../outside.py", "../config.json"], "hush") | code).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(text)
    auto_map = {"AutoModel": "own.Model", "AutoModelForMaskedLM": "../outside.Model"}
    (base / "config.json").write_text(json.dumps(config_of(base) | {"auto_map": auto_map}))
    (base / "modules.json").write_text('[{"path": "..", "type": "Pooling"}, {"path": "", "type": "Pooling"}]')
    folder = export(tmp_path / "run", *tuned(base))
    assert {file.name for file in folder.rglob("*")} == {*plain, *code, "modules.json"}
    assert config_of(folder)["auto_map"] == auto_map and [*(tmp_path / "run").iterdir()] == [folder]
    assert not any(b"hush" in file.read_bytes() for file in folder.iterdir())


def test_a_processor_reads_the_export_of_a_run_on_text_with_the_runs_template(tmp_path):
    base, tokenizer = save_base(tmp_path / "base", "gemma3"), byte_tokenizer()
    (base / "preprocessor_config.json").unlink()
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, extra_special_tokens=marks)
    pictures = transformers.Gemma3ImageProcessorPil(size={"height": 28, "width": 28})
    transformers.Gemma3Processor(pictures, tokenizer, image_seq_length=4).save_pretrained(base)
    (base / "chat_template.json").write_text('{"chat_template": "old"}')
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for template, expected in ((None, "old"), ("new", "new")):
        tokenizer.chat_template = template
        run.export_model(tmp_path, tuned(base, lora_r=2)[0], tokenizer)
        for name in ("model", "adapter"):
            processor = transformers.AutoProcessor.from_pretrained(tmp_path / name)
            assert (processor.image_seq_length, processor.chat_template) == (4, expected)


def test_sentence_transformers_reads_an_embedders_export_with_its_pooling_and_its_dense_layer(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    body = save_tiny(tmp_path / "body", "bert", transformers.AutoModel, dropout=0.0)
    modules = [Transformer(str(body)), Pooling(32, "cls"), dense := Dense(32, 8), Normalize()]
    library.SentenceTransformer(modules=modules, device="cpu").save(str(base := tmp_path / "base"))
    (base / "2_Dense/pytorch_model.bin").write_text("stale")
    model, settings = tuned(base, transformers.AutoModel)
    folder = export(tmp_path, model, settings)
    first = model(**transformers.AutoTokenizer.from_pretrained(base)("ba be", return_tensors="pt"))[0][0, 0]
    expected = torch.nn.functional.normalize(dense.linear(first).tanh(), dim=0)
    torch.testing.assert_close(as_the_card_says(folder).encode("ba be", convert_to_tensor=True), expected)
    assert not [*folder.rglob("*.bin")]


@pytest.mark.parametrize("lora_r", [0, 2])
def test_a_base_in_mxfp4_is_trained_and_exported_unpacked(lora_r, tmp_path):
    config = tiny_config("gpt_oss", len(byte_tokenizer()), intermediate_size=32, num_local_experts=4, sliding_window=8)
    CAUSAL.from_config(config).bfloat16().save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    stored = {name: tensor.clone() for name, tensor in tensors(base).items()}
    plain = set(stored)
    for name in [name for name in stored if stored[name].ndim == 3]:
        experts, _, rows = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, 1, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.full((experts, rows, 1), 122, dtype=torch.uint8)
    save_file(stored, base / "model.safetensors")
    (base / "config.json").write_text(json.dumps(config_of(base) | {"quantization_config": {"quant_method": "mxfp4"}}))
    model, settings = tuned(base, lora_r=lora_r)
    stacks = [weight for weight in model.parameters() if weight.ndim == 3]
    assert [(weight.requires_grad, weight.dtype) for weight in stacks] == [(not lora_r, torch.float32)] * 4
    folder = export(tmp_path, model, settings)
    assert tensors(folder).keys() == plain and "quantization_config" not in config_of(folder)
    assert_alike(as_the_card_says(folder), model)
    if lora_r:
        assert_alike(as_the_card_says(tmp_path / "adapter"), model)
        assert_alike(loading.load_model(CAUSAL, str(tmp_path / "adapter"), None).eval(), model)


def test_a_base_that_is_stored_in_4_bits_is_exported_unpacked(tmp_path):
    pytest.importorskip("bitsandbytes")
    base, packing = (
        save_tiny(tmp_path / "plain", "llama", dropout=0.0),
        transformers.BitsAndBytesConfig(load_in_4bit=True),
    )
    CAUSAL.from_pretrained(base, quantization_config=packing).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    model, settings = tuned(tmp_path / "base", lora_r=2, lora_dropout=0.0)
    folder = export(tmp_path, model, settings)
    assert tensors(folder).keys() == tensors(base).keys() and "quantization_config" not in config_of(folder)
    torch.testing.assert_close(as_the_card_says(folder)(TOKENS).logits, model.train()(TOKENS).logits, atol=0.05, rtol=0)
