"""One table for the guarantees that all recipes share: each passes `rawloop check`, and resumes to the same bits.

Dropout is on unless a row or its recipe turns it off. The XLA recipe needs another environment: see test_xla.py.
"""

import os
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from edits import after, edited, prelude
from launch import (
    AGENT,
    CAUSAL_LM,
    DISTILL,
    DPO,
    EMBED,
    GRPO,
    LOMO,
    MINIMAL_LM,
    ON_POLICY,
    REWARD_MODEL,
    TRANSLATE,
    VIDEO,
    VISION,
    assert_same_run,
    check,
    logged,
    read_jsonl,
    refused,
    train,
    weights,
)
from recipe_cases import embed_flags, video_flags, vision_flags
from safetensors.torch import load_file
from text_cases import (
    CASES,
    ENVIRONMENT,
    ONLY_IN_FULL_RECIPES,
    OWN_REWARD,
    ROWS,
    ROWS_FOR_ANY_RECIPE,
    SAMPLING,
    causal_terms,
    mean_loss,
    prepare_case,
)
from tiny import byte_tokenizer, save_model, save_tiny, write_jsonl

WIDE = {"hidden_size": 64, "num_hidden_layers": 1}
# causal_lm.py on models that are large enough for bitsandbytes to quantise their weights, or their optimizer's state.
WIDE_MODELS = {
    "wide llama": ("llama", WIDE | {"intermediate_size": 128, "head_dim": 32}),
    "wide gpt2": ("gpt2", WIDE),
    "wide mlp": ("llama", {"intermediate_size": 300, "num_hidden_layers": 1}),
}


def short_run(name, request, folder):
    """Return the script and the flags of a few steps of this recipe."""
    flags = request.getfixturevalue("translate_flags") | {"output_dir": folder / "run"}
    if name == "mbart_translate":
        return TRANSLATE, flags
    if name in CASES:
        return prepare_case(name, flags, folder, layers=1)[:2]
    if name == "embed":
        return EMBED, flags | embed_flags(folder)
    if name == "vision_language":
        return VISION, vision_flags(request.getfixturevalue("vision_folder"), folder)
    if name == "video_diffusion":
        return VIDEO, video_flags(request.getfixturevalue("video_folder"), folder)

    family, shape = WIDE_MODELS.get(name, ("llama", {"tie_word_embeddings": name in ("lomo", "distill")}))
    flags["model_name_or_path"] = save_tiny(folder / "start", family, **shape)
    rows = ROWS_FOR_ANY_RECIPE if name in ("dpo", "reward_model", "grpo", "grpo_agent", "distill_on_policy") else ROWS
    flags["data_path"] = write_jsonl(folder / "rows.jsonl", rows)
    if name.startswith("distill"):
        tokenizer = byte_tokenizer()
        teacher = {"vocab_size": len(tokenizer) + 8, "hidden_size": 48, "dropout": 0.1}
        flags["teacher_model_name_or_path"] = save_model(folder / "teacher", tokenizer, **teacher)
        return (DISTILL, flags) if name == "distill" else (ON_POLICY, flags | {"max_new_tokens": 6})
    if name == "grpo":
        return edited(GRPO, folder, prelude(OWN_REWARD)), flags | SAMPLING
    if name == "grpo_agent":
        return edited(AGENT, folder, prelude(ENVIRONMENT)), flags | SAMPLING | {"max_turns": 3}
    if name == "lomo":
        return LOMO, flags | {"mixed_precision": None, "per_device_train_batch_size": 7}
    if name == "minimal_lm":
        return MINIMAL_LM, flags | ONLY_IN_FULL_RECIPES | {"warmup_steps": None, "learning_rate": 1e-3}
    if name in WIDE_MODELS:
        return CAUSAL_LM, flags | {"max_new_tokens": 4}
    return {"dpo": DPO, "reward_model": REWARD_MODEL}[name], flags


def checked(script, flags):
    passed, output = check(script, flags)
    if script == LOMO:  # its step is one forward
        assert passed and output.count("pass  ") == 4 and "skip  micro-batches" in output, output
    else:
        assert passed and output.count("pass  ") == 5, output


def stopped(step, *, ranks, then=None):
    """Return a trial that stops the run after this step. `then(script, flags)` asserts more about the finished run."""

    def trial(script, flags):
        assert f"Stopped after step {step}" in train(script, flags | {"stop_after_step": step}, ranks)
        assert not (flags["output_dir"] / "model").exists()
        # The vision recipe's settings are in sections, so its run.yaml must be able to give them back.
        from_its_file = {"config": flags["output_dir"] / "run.yaml", "stop_after_step": "none"}
        assert "Resuming from" in train(script, from_its_file if script == VISION else flags, ranks)
        assert_ends_as_unbroken(script, flags, ranks)
        if then:
            then(script, flags)

    trial.__name__ = f"stopped on {ranks}"
    return trial


KILL_IN_STEP_3 = """\
if step == 2 and "KILL" in os.environ:
    rl.wait_for_save()
    dist.barrier()
    os.kill(os.getpid(), 9)
"""


def killed(*, ranks):
    """Return a trial in which every rank gets SIGKILL after the third update, with the second one saved."""

    def trial(script, flags):
        copy = edited(script, flags["output_dir"].parent, prelude("import os"), after("optimizer.step", KILL_IN_STEP_3))
        flags = flags | {"max_steps": 4, "save_steps": 2}
        with mock.patch.dict(os.environ, KILL="1"):
            train(copy, flags, ranks, succeeds=False)
        output = train(copy, flags, ranks)
        assert "step 2/" not in output and "step 3/" in output and "step 4/" in output
        assert script == MINIMAL_LM or "after step 2" in output
        assert_ends_as_unbroken(copy, flags, ranks)

    trial.__name__ = f"killed on {ranks}"
    return trial


def assert_ends_as_unbroken(script, flags, ranks):
    run, unbroken = flags["output_dir"], flags["output_dir"].with_name("unbroken")
    train(script, flags | {"output_dir": unbroken}, ranks)
    if script.name == MINIMAL_LM.name:  # it writes no log
        torch.testing.assert_close(weights(run / "model"), weights(unbroken / "model"), rtol=0, atol=0)
        return
    assert_same_run(run, unbroken)
    for name in ("samples.jsonl", "predictions.jsonl"):
        if (unbroken / name).exists():
            assert read_jsonl(run / name) == read_jsonl(unbroken / name)


def exports_its_best(script, flags):
    run = flags["output_dir"]
    best, _ = min(logged(run, "eval_loss"), key=lambda entry: entry[1])
    exported, saved = run / "model", run.with_name("unbroken") / f"checkpoint-{best}"
    for name in {"model.safetensors", *(path.name for path in exported.glob("*.safetensors"))}:
        torch.testing.assert_close(load_file(exported / name), load_file(saved / name), rtol=0, atol=0)
    assert (run / "samples.jsonl").exists() == ("max_new_tokens" in flags)


def learns_in_its_dtype(script, flags):
    dtypes = {tensor.dtype for tensor in weights(flags["output_dir"] / "model").values()}
    assert dtypes == {torch.float16 if flags["dtype"] == "fp16" else torch.bfloat16}
    (_, first), *_, (_, last) = logged(flags["output_dir"], "eval_loss")
    assert last < first


def goes_on_with_three_ranks(script, flags):
    run, three = flags["output_dir"], flags["output_dir"].with_name("three")
    train(script, flags | {"output_dir": three, "resume_from_checkpoint": run / "checkpoint-4"}, ranks=3)
    torch.testing.assert_close(logged(three, "loss"), logged(run, "loss")[4:], rtol=2e-3, atol=0)


def keeps_its_mix(script, flags):
    run = flags["output_dir"]
    assert logged(run, "texts/targets") == logged(run.with_name("unbroken"), "texts/targets") != []
    assert "data_path: was" in refused(script, flags | {"options": ["datasets.texts.weight=5"], "max_steps": 9})


def merges_into_the_unquantised_base(script, flags):
    from lora_cases import assert_exports_agree, base_of

    first, middle, last = (loss for _, loss in logged(flags["output_dir"], "eval_loss"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags["model_name_or_path"])
    unquantised = mean_loss(causal_terms, base_of(flags), tokenizer, None, ROWS).item()
    assert first > middle > last and 1e-5 < abs(first / unquantised - 1) < 0.02
    assert_exports_agree(flags, base_of(flags))


def row(name, trial, *groups, marks=(), **own):
    """The flags come as shared groups, and as the row's own, which also name it."""
    changes = {flag: value for group in (*groups, own) for flag, value in group.items()}
    words = [name, trial.__name__, *(f"{flag}={value}" for flag, value in own.items())]
    return pytest.param(name, trial, changes, id=", ".join(words), marks=marks)


variant = partial(row, marks=pytest.mark.sweep)  # a combination whose parts other rows run
EVALUATES = {"eval_fraction": 0.2, "eval_steps": 2}
BEST = EVALUATES | {"metric_for_best_model": "loss", "max_steps": 6}
ANY_RANKS = {"disable_dropout": True, "save_steps": 4}
QLORA = {"lora_r": 4, "lora_alpha": 8, "gradient_checkpointing": True, "eval_on_start": True, "eval_steps": 4}
ONE_BATCH = {"per_device_train_batch_size": 7}
FOUR_CLIPS = {"cache_latents": True, "train_batch_size": 4, "max_train_steps": None}
RANDOM_CLIPS = {"faster_motion_prob": 0.5, "noised_image_dropout": 0.3}

TABLE = [
    # test_command.py checks this recipe through the command itself.
    row("mbart_translate", stopped(5, ranks=1), logging_steps=3),
    row("mbart_translate", stopped(5, ranks=1), model_name_or_path=None, scratch_width=32),
    row("mbart_translate", stopped(5, ranks=1), optim="adamw_8bit"),
    row("mbart_translate", stopped(5, ranks=2), mixed_precision="fp16"),
    row("mbart_translate", stopped(5, ranks=3), fsdp=True),
    variant("mbart_translate", stopped(5, ranks=3)),
    variant("mbart_translate", checked, lora_r=4, fsdp=True),
    *(row(name, checked) for name in CASES),
    row("causal_lm", checked, lora_r=4, fsdp=True),
    variant("classify", checked, lora_r=4),
    *(row(name, stopped(3, ranks=2, then=exports_its_best), BEST, fsdp=True) for name in CASES),
    row("causal_lm", stopped(3, ranks=2, then=exports_its_best), BEST, mixed_precision="fp16"),
    *(
        variant(name, stopped(3, ranks=2, then=exports_its_best), BEST, mixed_precision="fp16")
        for name in ("classify", "tag_tokens", "director")
    ),
    row("wide mlp", stopped(4, ranks=2, then=goes_on_with_three_ranks), ANY_RANKS, optim="muon", fsdp=True),
    variant("wide mlp", stopped(4, ranks=2, then=goes_on_with_three_ranks), ANY_RANKS, optim="muon"),
    row("wide mlp", stopped(4, ranks=2, then=goes_on_with_three_ranks), ANY_RANKS, optim="adamw_8bit", fsdp=True),
    row("wide llama", stopped(5, ranks=2, then=merges_into_the_unquantised_base), QLORA, load_in_4bit=True),
    row("wide gpt2", stopped(5, ranks=2, then=merges_into_the_unquantised_base), QLORA, load_in_4bit=True),
    row("minimal_lm", checked),
    row("minimal_lm", killed(ranks=3)),
    row("lomo", checked, {"per_device_train_batch_size": 2, "global_batch_size": None}, optim="adalomo", dtype="bf16"),
    row("lomo", checked, lora_r=4, fsdp=True),
    row("lomo", stopped(5, ranks=1, then=learns_in_its_dtype), EVALUATES, dtype="fp16"),
    row("lomo", stopped(5, ranks=2, then=learns_in_its_dtype), EVALUATES, dtype="bf16", optim="adalomo"),
    row("lomo", stopped(5, ranks=2, then=learns_in_its_dtype), EVALUATES, dtype="bf16", optim="adalomo", fsdp=True),
    row("dpo", checked, lora_r=2, fsdp=True),
    row("reward_model", checked, lora_r=2, fsdp=True),
    row("distill", checked),
    row("distill", killed(ranks=2), {"disable_dropout": False}, fsdp=True),
    variant("distill", killed(ranks=2), {"disable_dropout": False}),
    row("distill_on_policy", checked),
    row("grpo", checked, ONE_BATCH, lora_r=2, fsdp=True),
    row("grpo_agent", checked, ONE_BATCH),
    row("grpo_agent", killed(ranks=1), {"eval_fraction": 0.2, "global_batch_size": 3}, mixed_precision="bf16"),
    variant("grpo_agent", killed(ranks=1), {"eval_fraction": 0.2, "global_batch_size": 3}),
    row("embed", checked),
    variant("embed", checked, lora_r=4, fsdp=True),
    row("embed", stopped(3, ranks=2, then=exports_its_best), BEST, fsdp=True),
    variant("embed", killed(ranks=2), mixed_precision="fp16"),
    row("vision_language", checked),
    row("vision_language", checked, {"freeze": "*vision_tower*"}, lora_r=4, fsdp=True),
    row("vision_language", stopped(2, ranks=2, then=keeps_its_mix), fsdp=True),
    variant("video_diffusion", checked, FOUR_CLIPS),
    row("video_diffusion", checked, FOUR_CLIPS, lora_r=4, fsdp=True),
    row("video_diffusion", stopped(2, ranks=2), RANDOM_CLIPS, use_8BitAdam=True),
    variant("video_diffusion", stopped(2, ranks=2), RANDOM_CLIPS, fsdp=True),
]


@pytest.mark.parametrize(("name", "trial", "changes"), TABLE)
def test_a_recipe_keeps_its_guarantees(name, trial, changes, request, tmp_path):
    if "lora_r" in changes:
        pytest.importorskip("peft")
    if changes.get("optim") == "adamw_8bit" or {"load_in_4bit", "use_8BitAdam"} & changes.keys():
        pytest.importorskip("bitsandbytes")
    script, flags = short_run(name, request, tmp_path)
    if changes.get("eval_on_start"):
        flags["eval_data_path"] = flags["data_path"]
    trial(script, flags | changes)
