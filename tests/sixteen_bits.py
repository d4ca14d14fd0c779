"""Each recipe on a tiny model that is stored in 16 bits, as the models that people download are."""

import json
import shutil

import pytest
import torch
import transformers
from launch import (
    AGENT,
    CAUSAL_LM,
    CLASSIFY,
    DIRECTOR,
    DISTILL,
    DPO,
    EMBED,
    GRPO,
    LOMO,
    MINIMAL_LM,
    ON_POLICY,
    REWARD_MODEL,
    ROOT,
    TAG_TOKENS,
    TRANSLATE,
    VIDEO,
    VISION,
    logged,
)
from safetensors.torch import load_file, save_file
from text_cases import ROWS
from tiny import save_tiny, t5_tokenizer, tiny_seq2seq, write_jsonl

INPUTS = ROOT / "tests/released/inputs"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STEPS = 4
SAMPLES = {"max_new_tokens": 3}
FILM = {"target_height": 32, "target_width": 48, "train_frame_num_range": "5,5", "max_text_seq_length": 8}
# For each case: the script, the model, the data, and flags of its own.
RECIPES = {
    "causal_lm": (CAUSAL_LM, "llama", "chats.jsonl", SAMPLES),
    "mixture": (CAUSAL_LM, "mixtral", "rows.jsonl", SAMPLES),
    "minimal_lm": (MINIMAL_LM, "llama", "rows.jsonl", {"eval_fraction": None, "logging_steps": None}),
    "director": (DIRECTOR, "llama", None, SAMPLES),
    "dpo": (DPO, "llama", "pairs.jsonl", {}),
    "reward_model": (REWARD_MODEL, "llama", "pairs.jsonl", {}),
    "distill": (DISTILL, "llama", "chats.jsonl", {}),
    "distill_on_policy": (ON_POLICY, "llama", "pairs.jsonl", SAMPLES),
    "grpo": (GRPO, "digits", "digits.jsonl", SAMPLES | {"num_generations": 8}),
    "grpo_agent": (AGENT, "digits", "digits.jsonl", SAMPLES | {"num_generations": 8, "max_turns": 2}),
    "lomo_finetune": (LOMO, "llama", "rows.jsonl", {"learning_rate": 0.03}),
    "mbart_translate": (TRANSLATE, "mbart", None, {"max_length": 12}),
    "t5": (TRANSLATE, "t5", None, {"max_length": 12}),
    "classify": (CLASSIFY, "bert", None, {"text_column": "text"}),
    "tag_tokens": (TAG_TOKENS, "bert", None, {}),
    "embed": (EMBED, "bert", None, {"anchor_column": "prompt", "positive_column": "text"}),
    "vision_language": (VISION, "llava", "questions.jsonl", SAMPLES),
    "video_diffusion": (VIDEO, "wan", "clips.csv", FILM | {"num_inference_steps": 2, "num_samples": 1}),
}
NEEDS = {"vision_language": ["PIL"], "video_diffusion": ["diffusers", "av", "ftfy", "accelerate", "PIL"]}


def stored_in(dtype, model, folder):
    if model == "t5":
        (tokenizer := t5_tokenizer()).save_pretrained(folder)
        tiny_seq2seq("t5", len(tokenizer)).save_pretrained(folder)
    elif model == "bert":
        save_tiny(folder, "bert", transformers.AutoModel)  # without a head, so that a new one stands beside the base
    else:
        shutil.copytree(INPUTS / model, folder)
    for path in folder.rglob("*.safetensors"):
        tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in load_file(path).items()}
        save_file(tensors, path, {"format": "pt"})
    for path in folder.rglob("config.json"):
        path.write_text(path.read_text().replace('"float32"', json.dumps(str(dtype).removeprefix("torch."))))
    return folder


def case(name, stored, compute, lora, folder):
    for package in [*NEEDS.get(name, []), *["peft"] * lora]:
        pytest.importorskip(package)
    script, model, data, own = RECIPES[name]
    rows = [{"zh": row["prompt"], "en": row["text"]} for row in ROWS] if script == TRANSLATE else ROWS
    flags = {"model_name_or_path": stored_in(DTYPES[stored], model, folder / "start"), "output_dir": folder / "run"}
    flags |= {"data_path": INPUTS / data if data else write_jsonl(folder / "rows.jsonl", rows), "eval_fraction": 0.25}
    flags |= {"mixed_precision": compute, "lora_r": 4 if lora else None, "learning_rate": 1e-3, "max_steps": STEPS}
    if name.startswith("distill"):
        flags["teacher_model_name_or_path"] = stored_in(DTYPES[stored], "mixtral", folder / "teacher")
    return script, flags | {"global_batch_size": 4, "logging_steps": 1, "save_steps": 2} | own


def exported(folder):
    """Return the tensors of the model that is trained; a video pipeline has others beside it."""
    (path,) = [*folder.glob("*model.safetensors"), *folder.glob("transformer/*.safetensors")]
    return load_file(path)


def train_resume_and_export(run, name, stored, compute, lora, folder, **changes):
    """`run(script, flags)` starts a recipe, and returns what it printed."""
    script, flags = case(name, stored, compute, lora, folder)
    flags, out = flags | changes, folder / "run"
    if script == MINIMAL_LM:  # it cannot be told to stop, so it loses what came after its first checkpoint
        run(script, flags)
        for path in (out / f"checkpoint-{STEPS}", out / "model"):
            shutil.rmtree(path)
        assert "step 2/" not in run(script, flags)
    else:
        run(script, flags | {"stop_after_step": 2})
        assert "after step 2" in run(script, flags)

    start, end = exported(folder / "start"), exported(out / "model")
    assert all(tensor.isfinite().all() for tensor in end.values())
    pairs = [(end[new], start[old]) for new in end for old in start if new.endswith(old)]
    assert any(new.shape == old.shape and not new.float().equal(old.float()) for new, old in pairs)
    if script != MINIMAL_LM:
        losses = logged(out, "loss")
        assert [step for step, _ in losses] == [*range(1, STEPS + 1)]
        metric = {GRPO: "eval_reward", AGENT: "eval_reward", ON_POLICY: "eval_kl"}.get(script, "eval_loss")
        figures = [*losses, logged(out, metric)[-1]]
        assert torch.tensor(figures).isfinite().all()
    if script in (CAUSAL_LM, DIRECTOR, GRPO, AGENT, VISION, VIDEO):
        assert [*out.glob("validation/**/*.mp4" if script == VIDEO else "samples.jsonl")]
