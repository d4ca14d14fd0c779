"""DPO and the reward model: the update of a plain loop on separate rows, TRL's loss, and every layout of pairs."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from edits import edited, prelude
from launch import (
    DPO,
    GENERATE,
    REWARD_MODEL,
    assert_same_run,
    logged,
    read_jsonl,
    refused,
    train,
    weights,
)
from text_cases import ROWS_FOR_ANY_RECIPE
from tiny import byte_tokenizer, random_pairs, save_tiny, tiny_config, write_jsonl

import rawloop as rl
from rawloop.recipes.dpo import Args
from rawloop.text import hidden_states, output_head, preferences, use_row_attention
from rawloop.text.chat.template import PLAIN_TEMPLATE

PAIRS = [
    {"prompt": one["zh"], "chosen": " " + one["en"], "rejected": " ku " + other["en"]}
    for one, other in zip(random_pairs(11, 20), random_pairs(11, 20, seed=1), strict=True)
]
SPLITS = [(1, {}), (2, {"per_device_train_batch_size": 1}), (3, {"fsdp": True, "gradient_checkpointing": True})]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def flags(start, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    flags = {"model_name_or_path": start, "data_path": data, "eval_data_path": data, "output_dir": tmp_path / "run"}
    flags |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_steps": 3, "logging_steps": 1}
    return flags | {"mixed_precision": "no", "global_batch_size": 5, "per_device_train_batch_size": 3}


def tokens_of(tokenizer, pair, side):
    return torch.tensor([[*tokenizer(pair["prompt"] + pair[side])["input_ids"], tokenizer.eos_token_id]])


def answer_logprobs(model, tokenizer, pair):
    """Return each side's summed log-probability, and its number of tokens."""
    first, sides = len(tokenizer(pair["prompt"])["input_ids"]), []
    for tokens in (tokens_of(tokenizer, pair, side) for side in ("chosen", "rejected")):
        logprobs = model(tokens).logits[0, first - 1 : -1].log_softmax(-1).gather(1, tokens[0, first:, None])
        sides.append((logprobs.sum(), len(logprobs)))
    return sides


def plain_loop(model, loss_of, flags):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=flags["learning_rate"]), []
    for step in range(flags["max_steps"]):
        loss = torch.stack([loss_of(PAIRS[row]) for row in rl.step_rows(step, size=11, batch_size=5, seed=42)]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
        losses.append((step + 1, loss.item()))
    torch.testing.assert_close(logged(flags["output_dir"], "loss")[-len(losses) :], losses, rtol=2e-4, atol=0)
    torch.testing.assert_close(weights(flags["output_dir"] / "model"), model.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [*SPLITS, (1, {"loss_type": "ipo"}), (1, {"loss_type": "simpo"}), (2, {"ref_model_name_or_path": "other"})],
    ids=str,
)
def test_dpo_makes_a_plain_loops_update(ranks, changes, flags, start, tmp_path):
    flags |= changes
    if "ref_model_name_or_path" in changes:
        flags["ref_model_name_or_path"] = save_tiny(tmp_path / "other", "gpt2")
    train(DPO, flags | {"stop_after_step": 1}, ranks)
    assert "Computing the reference" not in train(DPO, flags, ranks)
    tokenizer, load = byte_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained
    model, reference = load(start), load(flags.get("ref_model_name_or_path", start)).requires_grad_(False)

    def loss_of(pair):
        ((c, c_count), (r, r_count)), ((c_ref, _), (r_ref, _)) = (
            answer_logprobs(m, tokenizer, pair) for m in (model, reference)
        )
        if changes.get("loss_type") == "simpo":
            return -F.logsigmoid(2 * (c / c_count - r / r_count) - 0.5)
        if changes.get("loss_type") == "ipo":
            return ((c - c_ref) / c_count - (r - r_ref) / r_count - 1 / 0.2) ** 2
        return -F.logsigmoid(0.1 * ((c - c_ref) - (r - r_ref)))

    plain_loop(model, loss_of, flags)
    expected = [loss_of(pair).item() for pair in PAIRS]
    assert [row["loss"] for row in read_jsonl(tmp_path / "run/predictions.jsonl")] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
@pytest.mark.parametrize("as_chat", [False, True])
def test_the_loss_accuracy_and_margin_are_trls(loss_type, as_chat, flags, start, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    pairs = (
        [{key: [{"role": roles[key], "content": text}] for key, text in pair.items()} for pair in PAIRS]
        if as_chat
        else PAIRS
    )
    write_jsonl(flags["data_path"], pairs)
    if as_chat:  # TRL also scores what a template writes after the stop token, so this one writes nothing there
        flags["chat_template"] = tmp_path / "template.jinja"
        flags["chat_template"].write_text(PLAIN_TEMPLATE.replace("else '') + '\\n'", "else '\\n')"))
    train(DPO, flags | {"loss_type": loss_type})
    export, load = flags["output_dir"] / "model", transformers.AutoModelForCausalLM.from_pretrained
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "per_device_eval_batch_size": 11}
    rows = datasets.Dataset.from_list(pairs)
    config, tokenizer = (
        trl.DPOConfig(tmp_path / "trl", loss_type=loss_type, **options),
        transformers.AutoTokenizer.from_pretrained(export),
    )
    trainer = trl.DPOTrainer(
        load(export), load(start), config, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer
    )
    theirs = trainer.evaluate() | trainer.state.log_history[-1]
    for ours, name in (("loss", "loss"), ("accuracy", "rewards/accuracies"), ("margin", "rewards/margins")):
        assert logged(flags["output_dir"], f"eval_{ours}")[-1][1] == pytest.approx(theirs[f"eval_{name}"], rel=1e-3)


def test_a_longer_run_still_has_the_original_reference(flags, tmp_path):
    flags |= {"global_batch_size": 2, "per_device_eval_batch_size": 1}
    assert "for 2 pairs" in train(DPO, flags | {"max_steps": 1})
    assert "for 9 pairs" in train(DPO, flags | {"max_steps": 6})
    train(DPO, flags | {"max_steps": 6, "output_dir": tmp_path / "unbroken"})
    assert_same_run(flags["output_dir"], tmp_path / "unbroken")
    assert logged(flags["output_dir"], "loss")[0][1] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(("ranks", "changes"), SPLITS, ids=str)
def test_the_reward_model_makes_a_plain_loops_update_and_exports_the_same_scores(
    ranks, changes, flags, start, tmp_path
):
    kind = transformers.AutoModelForSequenceClassification
    model, tokenizer = kind.from_pretrained(start, num_labels=1), byte_tokenizer()
    model.save_pretrained(tmp_path / "with-head"), tokenizer.save_pretrained(tmp_path / "with-head")
    train(REWARD_MODEL, flags | changes | {"model_name_or_path": tmp_path / "with-head"}, ranks)

    def margin(model, pair):
        return (
            model(tokens_of(tokenizer, pair, "chosen")).logits[0, 0]
            - model(tokens_of(tokenizer, pair, "rejected")).logits[0, 0]
        )

    plain_loop(model, lambda pair: -F.logsigmoid(margin(model, pair)), flags)
    exported = kind.from_pretrained(tmp_path / "run/model")
    margins = [row["margin"] for row in read_jsonl(tmp_path / "run/predictions.jsonl")]
    assert margins == pytest.approx([margin(exported, pair).item() for pair in PAIRS], abs=1e-4)


@pytest.mark.parametrize("script", [DPO, REWARD_MODEL], ids=lambda script: script.name)
def test_it_learns_the_sample(script, tmp_path):
    train(script, {"max_steps": 100, "mixed_precision": "no", "output_dir": tmp_path})
    assert logged(tmp_path, "eval_accuracy")[-1][1] > 0.9


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("mistral", {"sliding_window": 3}), ("bloom", {})])
@pytest.mark.parametrize("frozen_head", [False, True])
def test_continuations_of_a_shared_prompt_equal_separate_rows(family, options, frozen_head):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, tie_word_embeddings=False, **options))
    model.get_output_embeddings().requires_grad_(not frozen_head)
    assert use_row_attention(model) == (family != "bloom")
    prompts, replies = (
        [[5], [*range(3, 45), 7, 8], [9, 9]],
        [[[6, 7], [8]], [[4], [5, 6, 7, 8], [9], [*range(30)]], [[3]]],
    )
    batch = rl.pack_continuations(prompts, replies, [7, 8, 9])
    assert len(batch.tree.tokens.input_ids) == 2 + 76 + 2 and batch.rows == [7, 7, 8, 8, 8, 8, 9]
    ours = rl.sum_by_row(
        rl.token_logprobs(hidden_states(model, batch), output_head(model), batch.targets, temperature=2), batch
    )
    separate = torch.stack(
        [
            -F.cross_entropy(
                model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / 2,
                torch.tensor(reply),
                reduction="sum",
            )
            for prompt, group in zip(prompts, replies, strict=True)
            for reply in group
        ]
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    results = [(values, torch.autograd.grad(values @ torch.arange(7.0), trained)) for values in (ours, separate)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


def load(rows, start, folder, **settings):
    args = Args(
        model_name_or_path=str(start), data_path=str(write_jsonl(folder / "a.jsonl", rows)), eval_fraction=0, **settings
    )
    data, _, tokenizer, _ = preferences.load_data(args)
    parts = [np.split(ids, np.cumsum(sizes)[:2]) for ids, sizes in zip(data["input_ids"], data["parts"], strict=True)]
    return [[tokenizer.decode(part.tolist()) for part in row] for row in parts], data.summary()


ASK, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "ba"), ("assistant", "be"), ("assistant", "bi"))
)


def test_every_layout_of_a_pair_gives_the_same_row(start, tmp_path):
    texts = [{"prompt": "ba da", "chosen": " be", "rejected": " go"}]
    texts += [{"prompt": "ba da ", "chosen": "be", "rejected": "go"}]  # here the space belongs to the answers' token
    for rows in (texts, [{"chosen": "ba da be", "rejected": "ba da go"}] * 2):
        assert load(rows, start, tmp_path)[0] == [["<s>ba da", " be</s>", " go</s>"]] * 2
    chats = [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "ba", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "ba", "chosen": [YES], "rejected": [NO]},
        {"prompt": [ASK], "chosen": "be", "rejected": "bi"},
    ]
    first, *others = load(chats, start, tmp_path)[0]
    assert (
        others == [first] * 4 and "ba" in first[0] and first[1].startswith("be</s>") and first[2].startswith("bi</s>")
    )
    assert load([{"prompt": "ba", "chosen": "be", "rejected": "bi"}], start, tmp_path, apply_chat_template=True)[0] == [
        first
    ]


def test_identical_empty_and_cut_pairs_are_counted(start, tmp_path):
    rows = [
        {"prompt": "ba", "chosen": " be", "rejected": " be", "score": 1},
        {"prompt": "ba", "chosen": " ", "rejected": " be"},
        {"prompt": "ba" + " da" * 30 + " ko", "chosen": " be", "rejected": " bi"},
        {"prompt": "ba", "chosen": " da" * 30 + " be", "rejected": " da" * 30 + " bi"},
    ]
    kept, summary = load(rows, start, tmp_path, max_length=8)
    assert kept == [["<s>ba da da da ko", " be</s>", " bi</s>"]]
    for count in (
        "1 dropped for identical",
        "1 dropped for an empty",
        "2 cut to 8",
        "1 dropped because",
        "used: 'score'",
    ):
        assert count in summary


def test_mistakes_are_named_and_the_preview_marks_the_answers(flags, tmp_path):
    assert "rejected: [[ ku " in train(DPO, flags | {"preview": True})
    (other := byte_tokenizer()).add_tokens(["zz"])
    other.save_pretrained(tmp_path / "other")
    tiny_config("llama").save_pretrained(tmp_path / "other")
    assert "its vocabulary is not" in refused(DPO, flags | {"ref_model_name_or_path": tmp_path / "other"})
    write_jsonl(flags["data_path"], [{"chosen": [ASK, YES], "rejected": [ASK | {"content": "bo"}, NO]}])
    assert "line 1: chosen and rejected must follow the same prompt" in refused(DPO, flags)


@pytest.mark.parametrize("script", [DPO, REWARD_MODEL])
def test_a_padded_family_keeps_to_the_ceiling_on_tokens(script, flags, tmp_path):
    show = """
pad = rl.Packed.pad
def shown(batch, *args):
    padded = pad(batch, *args)
    print("padded to", padded.shape[:2].numel())
    return padded
rl.Packed.pad = shown"""
    byte_tokenizer().save_pretrained(tmp_path / "bloom")
    config = tiny_config("bloom", len(byte_tokenizer()))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "bloom")
    flags |= {"model_name_or_path": tmp_path / "bloom", "per_device_max_tokens": 130, "global_batch_size": 11}
    output = train(edited(script, tmp_path, prelude(show)), flags | {"per_device_train_batch_size": None})
    sizes = [int(line.split()[-1]) for line in output.splitlines() if line.startswith("padded to")]
    assert 90 < max(sizes) <= 130


def results_in(folder):
    newest = max(folder.rglob("results.json"), key=lambda path: path.stat().st_mtime_ns)
    return {name: value for name, value in json.loads(newest.read_text()).items() if name != "step"}


def test_a_dpo_model_is_scored_against_the_reference_that_it_was_trained_with(lm_flags, llama_folder, tmp_path):
    lm_flags["model_name_or_path"] = base = shutil.copytree(llama_folder, tmp_path / "base")
    train(DPO, lm_flags | {"eval_fraction": None, "eval_data_path": lm_flags["data_path"]})
    expected, tuned = results_in(tmp_path / "run"), tmp_path / "run/model"
    assert expected["eval_loss"] < math.log(2) - 0.05
    scoring = {"do_train": False, "eval_data_path": lm_flags["data_path"], "mixed_precision": "no"}
    for model, folder in ((tuned, "apart"), (tuned, "run"), (base, "run")):
        train(DPO, scoring | {"model_name_or_path": model, "output_dir": tmp_path / folder})
        assert results_in(tmp_path / folder) == pytest.approx(expected, abs=1e-5)
    scoring["output_dir"] = tmp_path / "other"
    assert "cannot be scored against itself" in refused(DPO, scoring | {"model_name_or_path": base})
    save_tiny(base, "llama", initializer_range=0.2)
    assert "has changed or gone. Give --ref_model" in refused(DPO, scoring | {"model_name_or_path": tuned})
    train(DPO, scoring | {"model_name_or_path": tuned, "ref_model_name_or_path": llama_folder})
    assert results_in(tmp_path / "other") == pytest.approx(expected, abs=1e-5)


def test_dpo_resumes_once_its_reference_has_gone(lm_flags, tmp_path):
    lm_flags["ref_model_name_or_path"] = save_tiny(tmp_path / "reference", "gpt2")
    train(DPO, lm_flags | {"output_dir": tmp_path / "unbroken"})
    train(DPO, lm_flags | {"stop_after_step": 1})
    shutil.rmtree(tmp_path / "reference")
    assert "after step 1" in train(DPO, lm_flags)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_generate_gives_a_reward_models_score(lm_flags, tmp_path):
    train(REWARD_MODEL, lm_flags | {"eval_fraction": None, "eval_data_path": lm_flags["data_path"]})
    texts = [ROWS_FOR_ANY_RECIPE[1]["prompt"] + ROWS_FOR_ANY_RECIPE[1][side] for side in ("chosen", "rejected")]
    train(GENERATE, {"model_name_or_path": tmp_path / "run/model", "prompt": texts, "output_path": tmp_path / "out"})
    chosen, rejected = (line["score"] for line in read_jsonl(tmp_path / "out"))
    assert chosen - rejected == pytest.approx(read_jsonl(tmp_path / "run/predictions.jsonl")[1]["margin"], abs=1e-4)
