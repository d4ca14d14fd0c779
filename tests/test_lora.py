"""LoRA and QLoRA: the update of a plain PEFT loop, small checkpoints, and two ordinary exports."""

import json

import pytest
import torch
import transformers
from edits import before, edited
from launch import CAUSAL_LM, GENERATE, LOMO, TRANSLATE, logged, refused, train, weights
from lora_cases import LORA, PLAIN, TOKENS, assert_exports_agree, base_of
from safetensors.torch import load_file
from text_cases import ROWS, causal_terms, mean_loss, prepare_case
from tiny import byte_tokenizer, save_tiny, tiny_config, write_jsonl
from variants import swept

import rawloop as rl

peft = pytest.importorskip("peft")


@pytest.fixture
def flags(translate_flags, tmp_path):
    return prepare_case("causal_lm", translate_flags, tmp_path)[1] | LORA


@pytest.mark.parametrize("name", ["causal_lm", "classify", "tag_tokens"])
@pytest.mark.parametrize(
    ("ranks", "changes"),
    [swept(1, {}), (2, {"gradient_checkpointing": True}), (2, {"fsdp": True, "use_rslora": True})],
    ids=str,
)
def test_the_update_is_a_plain_peft_loops(name, ranks, changes, translate_flags, tmp_path):
    script, flags, kind, terms = prepare_case(name, translate_flags, tmp_path)
    output = train(script, flags := flags | LORA | PLAIN | changes, ranks)
    run, tokenizer = flags["output_dir"], transformers.AutoTokenizer.from_pretrained(flags["model_name_or_path"])
    model = peft.PeftModel.from_pretrained(base_of(flags, kind), run / "checkpoint-1", is_trainable=True).eval()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert f"Training {sum(weight.numel() for weight in trained):,} of" in output and "Warning" not in output
    optimizer = torch.optim.SGD(trained, lr=0.5)
    for step in range(1, 4):
        rows = [ROWS[row] for row in rl.step_rows(step, size=len(ROWS), batch_size=7, seed=42)]
        mean_loss(terms, model.get_base_model(), tokenizer, None, rows).backward()
        torch.nn.utils.clip_grad_norm_(trained, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(run / "adapter"), peft.get_peft_model_state_dict(model), atol=1e-5, rtol=0)
    assert not (run / "checkpoint-4/model.safetensors").exists()
    assert_exports_agree(flags, base_of(flags, kind))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_new_tokens_are_trained_and_saved(tied, whole, flags, tmp_path):
    folder = save_tiny(tmp_path / "grown", "llama", tie_word_embeddings=tied, num_hidden_layers=1)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    rows = [{"prompt": "ba <new>", "completion": " be <new> bi"}] * 7
    flags |= {"model_name_or_path": folder, "data_path": write_jsonl(tmp_path / "new.jsonl", rows)} | PLAIN
    train(CAUSAL_LM, flags | {"fsdp": True, "lora_modules_to_save": "embed_tokens" if whole else None}, ranks=2)
    base, merged = base_of(flags), weights(flags["output_dir"] / "model")["model.embed_tokens.weight"]
    old = base.get_input_embeddings().weight
    assert torch.equal(merged[:-1], old) != whole and not torch.allclose(merged[-1], old.mean(0), atol=1e-3)
    base.resize_token_embeddings(len(tokenizer))
    assert_exports_agree(flags, base, torch.tensor([[1, len(tokenizer) - 1, 5]]))
    answers = (
        train(GENERATE, {"model_name_or_path": flags["output_dir"] / name, "prompt": "ba <new>"})
        for name in ("adapter", "model")
    )
    assert len({answer.splitlines()[-1] for answer in answers}) == 1


def test_a_translation_adapter_loads_with_peft(translate_flags, tmp_path):
    train(TRANSLATE, flags := translate_flags | LORA | {"output_dir": tmp_path / "run"})
    assert_exports_agree(flags, base_of(flags, transformers.AutoModelForSeq2SeqLM), decoder_input_ids=TOKENS[:, :3])


@pytest.mark.parametrize("name", ["causal_lm", "classify"])
def test_a_16_bit_base_gives_one_update_with_and_without_fsdp(name, translate_flags, tmp_path):
    script, flags, kind, _ = prepare_case(name, translate_flags, tmp_path, layers=1)
    start = flags["model_name_or_path"]
    (kind if name == "causal_lm" else transformers.AutoModel).from_pretrained(start).bfloat16().save_pretrained(start)
    for lora in ({}, LORA):
        runs = [tmp_path / f"{bool(lora)}-{fsdp}" for fsdp in (False, True)]
        for run, fsdp in zip(runs, (False, True), strict=True):
            train(script, flags | PLAIN | lora | {"fsdp": fsdp, "output_dir": run}, 1 + fsdp)
        torch.testing.assert_close(*(weights(run / "model") for run in runs), atol=1e-5, rtol=0)
    for fsdp in (False, True):  # here the frozen weights stay in 16 bits
        train(
            script,
            flags
            | PLAIN
            | LORA
            | {"mixed_precision": "bf16", "fsdp": fsdp, "output_dir": (run := tmp_path / f"half-{fsdp}")},
        )
        torch.testing.assert_close(logged(run, "loss"), logged(runs[0], "loss"), rtol=0.03, atol=0)


@pytest.mark.parametrize("name", ["causal_lm", "classify"])
def test_an_adapter_folder_is_a_model_to_go_on_from(name, translate_flags, tmp_path):
    script, flags, _, _ = prepare_case(name, translate_flags, tmp_path, layers=1)
    flags |= {"eval_data_path": flags["data_path"], "max_steps": 3}
    output = train(script, flags | LORA | {"merge_adapter": False})
    (_, loss), adapter = logged(flags["output_dir"], "eval_loss")[-1], flags["output_dir"] / "adapter"
    assert f"The adapter is in {adapter}" in output and not adapter.with_name("model").exists()
    assert "is finished" in train(script, flags | LORA | {"merge_adapter": False})
    flags |= {"model_name_or_path": adapter, "eval_on_start": True}
    assert "has rank 4" in refused(script, flags | {"lora_r": 8})
    for run, lora in ((tmp_path / "same", {"lora_r": 4}), (tmp_path / "whole", {})):
        train(script, flags | lora | {"output_dir": run})
        assert logged(run, "eval_loss")[0] == (0, pytest.approx(loss, rel=1e-5))
    config = json.loads((tmp_path / "same/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "start") and not (tmp_path / "whole/adapter").exists()


@pytest.mark.parametrize(
    ("ranks", "changes"), [(1, {}), (1, {"max_grad_norm": 0}), (2, {}), (2, {"fsdp": True})], ids=str
)
def test_lomo_with_lora_is_sgd_on_the_base_and_adamw_on_the_adapters(ranks, changes, flags):
    flags |= PLAIN | {"optim": "lomo", "per_device_train_batch_size": 7, "max_new_tokens": None} | changes
    train(LOMO, flags | {"lora_learning_rate": 1e-3}, ranks)
    run, tokenizer = flags["output_dir"], transformers.AutoTokenizer.from_pretrained(flags["model_name_or_path"])
    model = peft.PeftModel.from_pretrained(base_of(flags), run / "checkpoint-1").requires_grad_(True).eval()
    adapters = [weight for name, weight in model.named_parameters() if "lora_" in name]
    base = [weight for name, weight in model.named_parameters() if "lora_" not in name]
    optimizers = torch.optim.SGD(base, lr=0.5), torch.optim.AdamW(adapters, 1e-3, weight_decay=0)
    for step in range(4):
        rows = [ROWS[row] for row in rl.step_rows(step, size=len(ROWS), batch_size=7, seed=42)]
        mean_loss(causal_terms, model.get_base_model(), tokenizer, None, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), flags["max_grad_norm"] or torch.inf)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (step > 0)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights(run / "model"), model.merge_and_unload().state_dict(), atol=5e-5, rtol=0)
    assert not (run / "adapter").exists()


def test_a_recipe_with_get_peft_model_added_exports_a_model_that_works(flags, tmp_path):
    add = "import peft; model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules='all-linear'))"
    script = edited(CAUSAL_LM, tmp_path, before("use_row_attention", add))
    flags |= dict.fromkeys(LORA)
    train(script, flags | {"stop_after_step": 3})
    train(script, flags)
    assert_exports_agree(flags, base_of(flags))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, use_dora=True),
        peft.IA3Config(),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=lambda config: type(config).__name__,
)
def test_any_peft_model_is_saved_small_in_your_own_loop_and_knows_its_base(config, tmp_path):
    def build(seed=0):
        base_config = tiny_config("llama", 100)
        torch.manual_seed(seed)
        base = transformers.AutoModelForCausalLM.from_config(base_config)
        return peft.get_peft_model(base, config).eval()

    model = build()
    model.get_base_model().model.norm.requires_grad_(True)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    folder = rl.save_checkpoint(tmp_path, 1, model, optimizer)
    torch.testing.assert_close(load_file(folder / "adapter_model.safetensors"), peft.get_peft_model_state_dict(model))
    assert not (folder / "model.safetensors").exists()
    again = build()
    again.get_base_model().model.norm.requires_grad_(True)
    rl.load_checkpoint(folder, again)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    with pytest.raises(rl.UsageError, match="another base model"):
        rl.load_checkpoint(folder, build(seed=1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"load_in_4bit": True, "fsdp": True}, "cannot shard 4-bit"),
        ({"load_in_4bit": True, "lora_r": None, "lora_alpha": None}, "--load_in_4bit has no effect without --lora_r"),
        ({"model_name_or_path": None}, "--lora_r needs --model_name_or_path"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_the_weights_load(changes, message, flags):
    (flags["model_name_or_path"] / "model.safetensors").unlink()
    assert message in refused(CAUSAL_LM, flags | changes)


def test_a_misspelt_module_is_named(flags):
    assert "has no v_prj. It has" in refused(CAUSAL_LM, flags | {"lora_target_modules": "q_proj,v_prj"})


@pytest.mark.parametrize("preset", ["chat-lora", "chat-qlora"])
def test_the_chat_presets_learn_at_ten_times_the_usual_rate(preset, tmp_path):
    pytest.importorskip("bitsandbytes")
    chats = [{"messages": [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "be bi"}]}] * 40
    flags = {
        "config": preset,
        "model_name_or_path": save_tiny(tmp_path / "base", "llama"),
        "output_dir": tmp_path / "run",
    }
    train(CAUSAL_LM, flags | {"data_path": write_jsonl(tmp_path / "chats.jsonl", chats), "logging_steps": 1})
    (_, before), (_, after) = logged(tmp_path / "run", "eval_loss")
    assert after < before and max(rate for _, rate in logged(tmp_path / "run", "learning_rate")) == 5e-4


def test_the_lean_layer_is_pefts_own_given_the_same_dropout_mask(monkeypatch):
    from rawloop.models import lean_lora

    model = peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(6, 5)),
        peft.LoraConfig(r=2, target_modules=["0"], lora_dropout=0.25, init_lora_weights=False),
    )
    layer, inputs, kept = model.get_base_model()[0], torch.randn(2, 4, 6, requires_grad=True), torch.rand(8, 6) > 0.25
    monkeypatch.setattr(lean_lora, "kept_entries", lambda shape, rate: (kept.to(torch.uint8), 1 / (1 - rate)))
    monkeypatch.setattr(layer.lora_dropout["default"], "forward", lambda x: x * kept.view(x.shape) / 0.75)
    results = []
    for _ in range(2):
        output = model(inputs)
        results.append(
            [
                output,
                torch.autograd.grad(
                    output.square().sum(), [inputs, *layer.lora_A.parameters(), *layer.lora_B.parameters()]
                ),
            ]
        )
        lean_lora.make_lean(model)
    assert type(layer) is lean_lora.LeanLinear
    torch.testing.assert_close(*results)


def test_the_lean_dropout_drops_its_share_independently_and_keeps_the_mean():
    from rawloop.models.lean_lora import kept_entries

    torch.manual_seed(0)
    result = torch.mul(*kept_entries(torch.Size([250_001, 4]), 0.3))
    assert result.unique().tolist() == [0, pytest.approx(1 / 0.7, rel=1e-4)]
    torch.testing.assert_close((result == 0).float().mean(0), torch.full((4,), 0.3), atol=0.004, rtol=0)
    torch.testing.assert_close(torch.corrcoef(result.T), torch.eye(4), atol=0.01, rtol=0)
