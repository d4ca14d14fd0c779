"""The most tuned families go through the recipes, from a file to an export, and docs/models.md says what each gets.

Every number is compared with plain transformers, which runs each row alone, in fp32, under the base's own class.
"""

import json
import math
import re
import shutil
from functools import cache

import pytest
import torch
import transformers
from edits import before, edited, prelude, with_diffs
from launch import (
    AGENT,
    CAUSAL_LM,
    DISTILL,
    DPO,
    GENERATE,
    GRPO,
    ON_POLICY,
    REWARD_MODEL,
    ROOT,
    VISION,
    logged,
    read_jsonl,
    refused,
    train,
    weights,
)
from tiny import write_jsonl
from tuned_families import FAMILIES, SAID, class_of, save_family, save_processor

peft = pytest.importorskip("peft")
IN_CI = ("Qwen3.5", "Gemma 4", "gpt-oss")
SYSTEM = {"role": "system", "content": "You are a harbour master. Answer in a few words, and say only what you know."}
ASKED = ["Name a tree.", "Name a river, and say where it runs.", "Two and two?", "Is the tide high at Brest?"]
TOLD = ["The larch.", "The Douro runs through Spain and Portugal.", "Four.", "It is."]
PROMPTS = [[SYSTEM, {"role": "user", "content": text}] for text in ASKED]
ANSWERS = [[{"role": "assistant", "content": text}] for text in TOLD]
CHATS = [{"messages": prompt + answer} for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]
PAIRS = [{"prompt": PROMPTS[at], "chosen": ANSWERS[at], "rejected": ANSWERS[at - 1]} for at in range(4)]
# Of a mean log-probability. Gemma rounds the scale of its embeddings to the type that it is loaded in.
TOLERANCE = {"no": 5e-4, "bf16": 3e-2}


def cases(usual, in_ci=IN_CI):
    """Each family in both precisions. All are left to the sweep but those `in_ci`, in the `usual` precision."""
    return [
        pytest.param(name, precision, marks=[] if name in in_ci and precision == usual else [pytest.mark.sweep])
        for name in FAMILIES
        for precision in TOLERANCE
    ]


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda name: save_family(tmp_path_factory.mktemp("base"), FAMILIES[name]))


def flags_for(base, rows, folder, **changes):
    data = write_jsonl(folder / "rows.jsonl", rows)
    flags = {"model_name_or_path": base, "data_path": data, "eval_data_path": data, "output_dir": folder / "run"}
    flags |= {"global_batch_size": len(rows), "max_steps": 2, "logging_steps": 1, "mixed_precision": "no"}
    return flags | {"lora_r": 4, "learning_rate": 3e-3, "lr_scheduler_type": "constant"} | changes


def plain(name, folder):
    model, report = class_of(FAMILIES[name]).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def with_adapter(name, base, run):
    return peft.PeftModel.from_pretrained(plain(name, base), run / "adapter")


@torch.no_grad()
def logprobs(model, tokens, labels):
    logits, targets = model(input_ids=torch.tensor([tokens])).logits[0, :-1].float(), torch.tensor(labels[1:])
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets != -100]


def mean_loss(model, rows):
    return -torch.cat([logprobs(model, *row) for row in rows]).mean().item()


def documented(name):
    """Return the family's row of the table in docs/models.md, by the columns' titles."""
    lines = (ROOT / "docs" / "models.md").read_text(encoding="utf-8").splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    (row,) = [row for row in table if row[0] == name]
    return dict(zip(table[0], row, strict=True))


def yes_or_no(value):
    return "yes" if value else "no"


def assert_is_the_bases_folder(name, base, export):
    before, after = weights(base), weights(export)
    assert {key: one.shape for key, one in after.items()} == {key: one.shape for key, one in before.items()}
    old, new = (json.loads((folder / "config.json").read_bytes()) for folder in (base, export))
    assert (new["model_type"], new["architectures"]) == (old["model_type"], old["architectures"])
    beside = [key for key in before if any(part in key for part in ("vision", "visual", "audio", "mtp."))]
    assert all(torch.equal(after[key].float(), before[key].float()) for key in beside)
    assert bool(beside) == bool(FAMILIES[name].whole)
    assert documented(name)["Export"] == f"`{new['architectures'][0]}`"


# It writes down each row with its labels, and then the shape in which the model gets the first micro-batch.
WATCH = """
import json
def watch(model, batch):
    labels = torch.full_like(batch.input_ids, -100).index_put((batch.target_positions,), batch.targets)
    starts = (batch.position_ids == 0).nonzero()[1:, 0]
    rows = zip(*([part.tolist() for part in whole.tensor_split(starts)] for whole in (batch.input_ids, labels)))
    print("rows:", json.dumps([[tokens + targets[-1:], [-100, *targets]] for tokens, targets in rows]))
    def show(layer, inputs):
        print("shape:", json.dumps(inputs[0].shape))
        hook.remove()
    hook = model.get_input_embeddings().register_forward_pre_hook(show)
"""


def watched(recipe, flags, folder):
    output = train(edited(recipe, folder, prelude(WATCH), before("sync_gradients", "watch(model, batch)")), flags)
    return printed(output, "rows:"), printed(output, "shape:")


def printed(output, label):
    return json.loads(output.partition(label)[2].splitlines()[0])


@pytest.mark.parametrize(("name", "precision"), cases("no", [*IN_CI, "Mistral 3", "Nemotron 3"]))
def test_chats_train_with_lora_and_both_exports_have_the_trained_loss(name, precision, base_of, tmp_path):
    base, run = base_of(name), tmp_path / "run"
    flags = flags_for(base, CHATS, tmp_path, mixed_precision=precision, max_new_tokens=3)
    rows, shape = watched(CAUSAL_LM, flags, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    written = [tokenizer.apply_chat_template(chat["messages"], tokenize=False) for chat in CHATS]
    assert len(rows) == 4
    for tokens, labels in rows:
        taught = tokenizer.decode([label for label in labels if label != -100])
        (at,) = [at for at in range(4) if ASKED[at] in tokenizer.decode(tokens)]
        assert TOLD[at] in taught and ASKED[at] not in taught and taught.endswith(tuple(FAMILIES[name].stops))
        ours, theirs = (re.sub(r"\d{4}-\d\d-\d\d", "a date", text) for text in (tokenizer.decode(tokens), written[at]))
        assert ours.partition(TOLD[at])[0] == theirs.partition(TOLD[at])[0]

    first, last = logged(run, "loss")[0][1], logged(run, "eval_loss")[-1][1]
    assert first == pytest.approx(mean_loss(plain(name, base), rows), abs=TOLERANCE[precision])
    assert last < first - 2 * TOLERANCE[precision]
    for model in (plain(name, run / "model"), with_adapter(name, base, run)):
        assert last == pytest.approx(mean_loss(model, rows), abs=TOLERANCE[precision])
    assert_is_the_bases_folder(name, base, run / "model")
    assert documented(name)["No padding"] == yes_or_no(shape[0] == 1)
    assert documented(name)["Shared starts"] == yes_or_no(math.prod(shape) < sum(len(tokens) for tokens, _ in rows))


@pytest.mark.parametrize(("name", "precision"), cases("bf16"))
def test_dpo_reaches_the_margin_that_its_export_has(name, precision, base_of, tmp_path):
    base, run = base_of(name), tmp_path / "run"
    rows, _ = watched(DPO, flags_for(base, PAIRS, tmp_path, mixed_precision=precision), tmp_path)
    models = plain(name, run / "model"), plain(name, base)
    trained, reference = (torch.stack([logprobs(model, *row).sum() for row in rows]) for model in models)
    margin = 0.1 * (trained - reference).view(4, 2).diff().neg().mean().item()
    assert logged(run, "loss")[0][1] == pytest.approx(math.log(2), abs=TOLERANCE[precision])
    assert logged(run, "eval_margin")[-1][1] == pytest.approx(margin, abs=TOLERANCE[precision])
    assert margin > TOLERANCE[precision]


# A random model calls no tool, so its draws are replaced by a script. The log-probabilities stay the sampler's own.
# The first episode of a group calls the tool and then answers; the other answers at once, and wrongly.
SCRIPTED = '''
import json
import numpy as np
from rawloop.sampling import draw, sampler

def tide_at(port: str) -> str:
    """Tell the height of the tide.

    Args:
        port: Which port.
    """
    return f"{port}: 7 metres"

TOOLS = [tide_at] if CALL else []
respond = lambda messages, row: None
reward = lambda messages, row: float("high" in messages[-1]["content"])

def script(self, reply):
    answer = ANSWER.replace("high", "low") if reply.number else ANSWER
    text = CALL if CALL and reply.number == reply.turn == 0 else answer
    self.draws[reply] = np.resize(np.float32(self.tokenizer.encode(text, add_special_tokens=False)), self._room(reply))
    print("paged:", json.dumps(self.decoder is not None))

def follow(self, logits, tokens, history):
    return torch.stack([tokens, logits.float().log_softmax(-1).gather(1, tokens.long()[:, None])[:, 0]], 1)

sampler.Sampler._seed, draw.Draw.__call__ = script, follow
'''


def scripted_agent(name, folder, call, diffs=""):
    (folder / AGENT.name).write_text(with_diffs(AGENT.read_text(encoding="utf-8"), diffs), encoding="utf-8")
    environment = f"CALL, ANSWER = {call!r}, {FAMILIES[name].answer!r}\n{SCRIPTED}"
    show = 'print("episodes:", json.dumps([[one["tokens"], one["logprobs"]] for one in played]))'
    return edited(folder / AGENT.name, folder, prelude(environment), before("cut_groups", show))


def agent_flags(base, folder, **changes):
    flags = flags_for(base, [{"prompt": prompt} for prompt in PROMPTS[2:]], folder, eval_data_path=None)
    return flags | {"eval_fraction": 0, "num_generations": 2, "max_length": 2048} | changes


@pytest.mark.parametrize(("name", "precision"), cases("bf16"))
def test_an_agent_calls_a_tool_and_samples_with_the_models_own_probabilities(name, precision, base_of, tmp_path):
    base, run, call = base_of(name), tmp_path / "run", FAMILIES[name].call
    flags = agent_flags(base, tmp_path, mixed_precision=precision, beta=0.1)
    tools, diffs = documented(name)["Tools"], ""
    if tools == "no":
        assert "cannot show tools" in refused(scripted_agent(name, tmp_path, SAID), flags)
    elif tools == "with a reader":
        assert "give read_calls" in refused(scripted_agent(name, tmp_path, call), flags)
        diffs = (ROOT / "docs" / "agents.md").read_text(encoding="utf-8").partition("### A reader of your own")[2]
    output = train(scripted_agent(name, tmp_path, call, diffs), flags)
    start, tokenizer = plain(name, base), transformers.AutoTokenizer.from_pretrained(base)
    episodes = printed(output, "episodes:")
    rows, sampled = ([item for episode in episodes for item in episode[part]] for part in (0, 1))
    narrow = class_of(FAMILIES[name]).from_pretrained(base, dtype=torch.bfloat16)
    exact, rounded = (torch.cat([logprobs(model, *row) for row in rows]) for model in (start, narrow))
    allowed = TOLERANCE["no"] if precision == "no" else 3 * (rounded - exact).abs().mean()  # transformers' own error
    assert (exact - torch.tensor(sampled)).abs().mean() < allowed
    assert all(gap < allowed for _, gap in logged(run, "logprob_gap"))  # also once the adapters have moved
    assert logged(run, "kl")[0][1] < 1e-4 and logged(run, "kl")[1][1] > 0

    def lead(model):  # of the episode with the higher reward
        return mean_loss(model, episodes[1][0]) - mean_loss(model, episodes[0][0])

    assert lead(plain(name, run / "model")) > lead(start)
    results = [turn["content"] for turn in read_jsonl(run / "samples.jsonl")[0]["messages"] if turn["role"] == "tool"]
    was_told = results == ["Brest: 7 metres"] and results[0] in tokenizer.decode(episodes[0][0][-1][0])
    assert was_told == (tools != "no")
    assert documented(name)["Paged sampler"] == yes_or_no(printed(output, "paged:"))


def test_named_targets_reach_through_the_wrappers_in_gemma_4s_towers(base_of, tmp_path):
    base, run = base_of("Gemma 4"), tmp_path / "run"
    flags = flags_for(base, CHATS, tmp_path, lora_target_modules="q_proj,v_proj", max_new_tokens=1)
    rows, _ = watched(CAUSAL_LM, flags, tmp_path)
    adapted = {re.search(r"self_attn\.(.*)\.lora", key)[1] for key in weights(run / "adapter")}
    assert adapted == {"q_proj", "v_proj", "q_proj.linear", "v_proj.linear"}
    expected = mean_loss(with_adapter("Gemma 4", base, run), rows)
    assert logged(run, "eval_loss")[-1][1] == pytest.approx(expected, abs=TOLERANCE["no"])


MOST_TUNED = [*IN_CI, "Qwen3.5 MoE", "Gemma 4 MoE"]
EXACT = {"optim": "sgd", "learning_rate": 0.1, "disable_dropout": True}
LAYOUTS = [{"fsdp": True, "gradient_checkpointing": True}, {"gradient_checkpointing": True}]


def assert_same_in_every_layout(script, flags, folder):
    """Two ranks that recompute their layers, with and without FSDP, stop and resume, and end where one rank does."""
    train(script, flags)
    for at, layout in enumerate(LAYOUTS):
        other = flags | layout | {"output_dir": folder / f"layout-{at}"}
        train(script, other | {"stop_after_step": 1}, ranks=2)
        train(script, other, ranks=2)
        torch.testing.assert_close(*(weights(one["output_dir"] / "model") for one in (other, flags)), atol=2e-4, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("lora_r", [4, None])
@pytest.mark.parametrize("name", MOST_TUNED)
def test_the_layout_does_not_change_what_chats_teach(name, lora_r, base_of, tmp_path):
    longer = {"messages": [*CHATS[0]["messages"], *CHATS[1]["messages"][1:]]}
    flags = flags_for(base_of(name), [*CHATS, longer], tmp_path, lora_r=lora_r, max_new_tokens=3, **EXACT)
    assert_same_in_every_layout(CAUSAL_LM, flags, tmp_path)
    assert_is_the_bases_folder(name, base_of(name), tmp_path / "layout-0/model")
    assert {tensor.dtype for tensor in weights(tmp_path / "layout-0/model").values()} == {torch.float32}


@pytest.mark.sweep
@pytest.mark.parametrize("name", MOST_TUNED)
def test_grpo_under_fsdp_in_bf16_samples_from_the_weights_that_it_trains(name, base_of, tmp_path):
    script = edited(GRPO, tmp_path, prelude("reward = lambda reply, row: float(sum(map(ord, reply)))"))
    flags = agent_flags(base_of(name), tmp_path, beta=0.1, max_new_tokens=6, mixed_precision="bf16", **LAYOUTS[0])
    for lora_r in (4, None):
        train(script, flags | {"lora_r": lora_r, "output_dir": (run := tmp_path / f"rank-{lora_r}")}, ranks=2)
        assert all(gap < TOLERANCE["bf16"] for _, gap in logged(run, "logprob_gap"))
        assert logged(run, "kl")[0][1] < 1e-4 and logged(run, "kl")[1][1] > 0


@pytest.mark.sweep
@pytest.mark.parametrize("name", MOST_TUNED)
def test_a_reward_model_scores_as_its_export_does(name, base_of, tmp_path):
    flags, kind = flags_for(base_of(name), PAIRS, tmp_path), transformers.AutoModelForSequenceClassification
    if type(transformers.AutoConfig.from_pretrained(base_of(name))) not in kind._model_mapping:
        assert refused(REWARD_MODEL, flags).strip().endswith("AutoModelForSequenceClassification.")
        return
    show = 'print("rows:", [row[row >= 0].tolist() for row in batch.pad(batch.input_ids, -1)])'
    rows = printed(train(edited(REWARD_MODEL, tmp_path, before("sync_gradients", show)), flags), "rows:")
    model = kind.from_pretrained(tmp_path / "run/model")
    scores = torch.cat([model(input_ids=torch.tensor([row])).logits[0] for row in rows]).view(4, 2)
    margin = (scores[:, 0] - scores[:, 1]).mean().item()
    assert logged(tmp_path / "run", "eval_margin")[-1][1] == pytest.approx(margin, abs=TOLERANCE["no"])


@pytest.mark.sweep
@pytest.mark.parametrize("name", MOST_TUNED)
def test_an_export_generates_as_transformers_does_and_teaches_its_base(name, base_of, tmp_path):
    base, export = base_of(name), tmp_path / "run/model"
    train(
        CAUSAL_LM, flags := flags_for(base, CHATS, tmp_path, eval_data_path=None, eval_fraction=0, learning_rate=0.02)
    )
    for script in (DISTILL, ON_POLICY):
        run, limit = tmp_path / script.stem, {"max_new_tokens": 4} if script == ON_POLICY else {}
        changes = {
            "teacher_model_name_or_path": export,
            "output_dir": run,
            "mixed_precision": "bf16",
            "learning_rate": 1e-3,
        }
        train(script, flags | changes | limit)
        assert 0 < logged(run, "loss")[0][1] < 10
    model, tokenizer, expected = plain(name, export), transformers.AutoTokenizer.from_pretrained(export), []
    for text in ASKED:
        inputs = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
    for folder in (export, tmp_path / "run/adapter"):
        results = tmp_path / f"{folder.name}.jsonl"
        train(GENERATE, {"model_name_or_path": folder, "prompt": ASKED, "max_new_tokens": 5, "output_path": results})
        assert [line["text"] for line in read_jsonl(results)] == expected


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in MOST_TUNED if FAMILIES[name].whole])
def test_pictures_and_text_train_together(name, base_of, vision_folder, tmp_path):
    pytest.importorskip("torchvision")  # their processors also read video
    base, run = shutil.copytree(base_of(name), tmp_path / "base"), tmp_path / "run"
    save_processor(base, FAMILIES[name])
    rows = [CHATS[at] | {"images": [str(vision_folder / f"{at}.png")]} for at in range(2)]
    flags = flags_for(base, [*rows, *CHATS[2:]], tmp_path, max_new_tokens=3, **EXACT)
    keep = f"torch.save(vision.collate(data, mine, processor), {str(tmp_path)!r} + f'/batch-{{index}}.pt')"
    train(edited(VISION, tmp_path, before("sync_gradients", keep)), flags)
    kept = [torch.load(file, weights_only=True) for file in tmp_path.glob("batch-*.pt")]
    batches = [{key: batch[key] for key in batch["arguments"]} for batch in kept]
    assert sorted("pixel_values" in batch for batch in batches) == [False, True]
    for folder, figure in ((base, logged(run, "loss")[0][1]), (run / "model", logged(run, "eval_loss")[-1][1])):
        model, counts = plain(name, folder), [(batch["labels"] != -100).sum() for batch in batches]
        losses = [model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)]
        assert figure == pytest.approx((sum(losses) / sum(counts)).item(), abs=TOLERANCE["no"])
    assert type(transformers.AutoProcessor.from_pretrained(run / "model")).__name__.endswith("Processor")
    other = flags | LAYOUTS[0] | {"output_dir": tmp_path / "sharded", "mixed_precision": "bf16"}
    train(VISION, other, ranks=2)
    torch.testing.assert_close(
        logged(tmp_path / "sharded", "loss"), logged(run, "loss"), atol=TOLERANCE["bf16"], rtol=0
    )
