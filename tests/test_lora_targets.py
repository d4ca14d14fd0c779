"""What LoRA adapts on the models that people bring: a mixture's experts, and a stop token that was never learnt."""

import json
import sys

import pytest
import torch
import transformers
from launch import CAUSAL_LM, GENERATE, _run_script, as_argv, logged, on_ranks, train, weights
from lora_cases import LORA, PLAIN, assert_exports_agree, base_of
from releases import copy_from_git
from text_cases import ROWS, causal_terms, mean_loss, prepare_case
from tiny import byte_tokenizer, save_tiny, write_jsonl

import rawloop as rl
from rawloop import run
from rawloop.recipes.causal_lm import Args

peft = pytest.importorskip("peft")
MIXTURES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},
    # With so many layers PEFT shortens the list of targets, and then reads its names as the experts' too.
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
MIXTURES["qwen2_moe"] |= {"num_hidden_layers": 3}


@pytest.fixture
def flags(translate_flags, tmp_path):
    return prepare_case("causal_lm", translate_flags, tmp_path)[1] | LORA


def save_mixture(folder, family, dtype=torch.float32):
    save_tiny(folder, family, dropout=0.0, num_experts_per_tok=2, **MIXTURES[family])
    byte_tokenizer().save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(folder).to(dtype).save_pretrained(folder)
    return folder


def changed_in_export(flags):
    merged = transformers.AutoModelForCausalLM.from_pretrained(flags["output_dir"] / "model").state_dict()
    return {name for name, weight in base_of(flags).state_dict().items() if not torch.equal(weight, merged[name])}


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("qwen3_moe", 2, {"fsdp": True, "gradient_checkpointing": True}),
        ("gpt_oss", 2, {}),
        ("mixtral", 1, {}),
        ("qwen2_moe", 1, {}),
    ],
    ids=str,
)
def test_experts_get_the_update_of_a_plain_peft_loop(family, ranks, changes, flags, tmp_path):
    flags |= {"model_name_or_path": save_mixture(tmp_path / family, family)} | PLAIN | changes
    assert "RuntimeWarning" not in train(CAUSAL_LM, flags, ranks)
    model = peft.PeftModel.from_pretrained(base_of(flags), flags["output_dir"] / "checkpoint-1", is_trainable=True)
    optimizer = torch.optim.SGD(trained := [weight for weight in model.parameters() if weight.requires_grad], lr=0.5)
    for step in range(1, 4):
        rows = [ROWS[row] for row in rl.step_rows(step, size=len(ROWS), batch_size=7, seed=42)]
        mean_loss(causal_terms, model.get_base_model().eval(), byte_tokenizer(), None, rows).backward()
        torch.nn.utils.clip_grad_norm_(trained, 0.5)
        optimizer.step(), optimizer.zero_grad()
    expected = peft.get_peft_model_state_dict(model)
    torch.testing.assert_close(weights(flags["output_dir"] / "adapter"), expected, atol=1e-5, rtol=0)
    assert_exports_agree(flags, base_of(flags))
    matrices = {name for name, weight in base_of(flags).named_parameters() if weight.ndim > 1 and "bias" not in name}
    spared = ("embed_tokens.weight", "lm_head.weight", ".gate.weight", "router.weight")
    assert changed_in_export(flags) == {name for name in matrices if not name.endswith(spared)}


@pytest.mark.parametrize(("family", "fsdp"), [("mixtral", True), ("gpt_oss", False)])
def test_a_mixture_in_16_bits_resumes_to_the_same_bits_with_dropout(family, fsdp, flags, tmp_path):
    flags |= {"model_name_or_path": save_mixture(tmp_path / family, family, torch.bfloat16), "fsdp": fsdp}
    flags |= {"mixed_precision": "bf16", "max_steps": 4, "eval_data_path": flags["data_path"], "max_new_tokens": 2}
    train(CAUSAL_LM, flags := flags | {"save_steps": 2}, 1 + fsdp)
    again = {"output_dir": tmp_path / "again", "resume_from_checkpoint": flags["output_dir"] / "checkpoint-2"}
    assert "after step 2" in train(CAUSAL_LM, flags | again, 1 + fsdp)
    torch.testing.assert_close(
        weights(flags["output_dir"] / "model"), weights(tmp_path / "again/model"), atol=0, rtol=0
    )
    assert_exports_agree(flags, base_of(flags))


def adapted(folder, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    args = Args(model_name_or_path=str(folder), data_path="rows", lora_r=2, **settings)
    run.add_lora(model, args, torch.device("cpu"), torch.float32)
    return model


@pytest.mark.parametrize(
    ("targets", "stacks"),
    [
        (("q_proj",), set()),
        (("q_proj", "experts"), {"gate_up_proj", "down_proj"}),
        (("q_proj", "gate_proj", "up_proj"), {"gate_up_proj"}),
        (("down_proj",), {"down_proj"}),
    ],
)
def test_experts_can_be_named_and_linear_layers_beside_them_keep_their_dropout(targets, stacks, tmp_path):
    model = adapted(save_mixture(tmp_path, "qwen3_moe"), lora_target_modules=targets, lora_dropout=0.3)
    assert {layer.parameter_name for layer in model.modules() if hasattr(layer, "parameter_name")} == stacks
    rates = [layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)]
    assert rates == [0.3, 0.3] * ("q_proj" in targets)


def save_without_a_stop(folder, *, tied):
    """The chat template's stop token has the row of three unused tokens, to within a little noise."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<a>", "<b>", "<c>", "<end>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}assistant:{% endif %}"
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(folder, "llama", tie_word_embeddings=tied))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for weight in (model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data):
        weight[-4:] = weight[-4] + 1e-4 * torch.randn(4, 32)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    chats = [{"messages": [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "be"}]}] * 7
    return {"model_name_or_path": folder, "data_path": write_jsonl(folder / "chats.jsonl", chats)}


@pytest.mark.parametrize(("tied", "fsdp"), [(False, False), (True, True)])
def test_a_stop_token_that_the_base_never_learnt_is_trained(tied, fsdp, flags, tmp_path):
    flags |= save_without_a_stop(tmp_path / "base", tied=tied) | {"mixed_precision": "bf16", "fsdp": fsdp}
    flags["per_device_train_batch_size"] = 7
    assert "has not learnt the stop token" in train(
        CAUSAL_LM, flags | {"max_steps": 16, "learning_rate": 0.05}, 1 + fsdp
    )
    merged = transformers.AutoModelForCausalLM.from_pretrained(flags["output_dir"] / "model")
    tokens = transformers.AutoTokenizer.from_pretrained(flags["model_name_or_path"])("user:ba<end>assistant:be")
    assert merged(torch.tensor([tokens.input_ids])).logits[0, -1].softmax(0)[-1] > 0.5  # among twins, a quarter
    assert torch.equal(merged.lm_head.weight[:-1], base_of(flags).lm_head.weight[:-1])
    assert_exports_agree(flags, base_of(flags), torch.tensor([tokens.input_ids]))
    asked = {"model_name_or_path": flags["output_dir"] / "adapter", "prompt": "ba", "chat": True}
    assert json.loads(train(GENERATE, asked).splitlines()[-1])["text"] == "be"


@pytest.mark.parametrize("bias", [False, True])
def test_the_lean_head_is_pefts_own(bias):
    from rawloop.models import lean_lora

    config = peft.TrainableTokensConfig(target_modules=["0"], token_indices=[3, 1], init_weights=False)
    model, results = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(6, 5, bias)), config), []
    inputs = [torch.randn(2, 4, 6, requires_grad=True), *(w for w in model.parameters() if w.requires_grad)]
    for _ in range(2):
        results.append([logits := model(inputs[0]), torch.autograd.grad(logits.square().sum(), inputs)])
        lean_lora.make_lean(model)
    assert type(model.get_base_model()[0]) is lean_lora.LeanHeadRows
    torch.testing.assert_close(*results)


def test_a_stop_token_with_a_row_of_its_own_is_left_alone(flags):
    assert adapted(flags["model_name_or_path"]).peft_config["default"].trainable_token_indices is None


def train_with_another_library(script, flags, library):
    """Its `rawloop` takes the place of the one that this process has imported."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "rawloop"]:
        del sys.modules[name]
    sys.path.insert(0, str(library))
    _run_script(script, as_argv(flags))


@pytest.mark.parametrize("base", ["gpt_oss", "without a stop"])
def test_a_run_of_0_2_goes_on_with_what_it_adapted(base, flags, tmp_path):
    copy_from_git("0.2", ["rawloop", "recipes"], tmp_path)
    script = tmp_path / "recipes/causal_lm.py"
    if base == "gpt_oss":
        flags["model_name_or_path"] = save_mixture(tmp_path / "base", base)
    else:
        flags |= save_without_a_stop(tmp_path / "base", tied=True)
    flags |= {"max_steps": 4, "save_steps": 2, "disable_dropout": True}
    on_ranks(1, train_with_another_library, script, flags | {"output_dir": (then := tmp_path / "then")}, tmp_path)
    assert not any("experts" in name or "token" in name for name in weights(then / "adapter"))
    train(CAUSAL_LM, flags | {"resume_from_checkpoint": then / "checkpoint-2", "resume_edited": True})
    torch.testing.assert_close(weights(flags["output_dir"] / "model"), weights(then / "model"), atol=2e-5, rtol=0)
    assert [step for step, _ in logged(flags["output_dir"], "loss")] == [3, 4]
