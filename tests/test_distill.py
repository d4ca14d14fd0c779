"""Distillation: a plain loop's update and metrics on separate rows with whole logits, and the teachers it refuses."""

import copy
import json
import shutil

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from edits import after, edited, prelude, with_diffs
from launch import DISTILL, ROOT, logged, read_jsonl, refused, train
from plain_sampling import draw_plainly
from tiny import byte_tokenizer, random_pairs, save_tiny, tiny_config, write_jsonl

import rawloop as rl
from rawloop.recipes.distill import Args, Loss
from rawloop.text import distillation, lm_data

ROWS = [{"prompt": pair["zh"], "completion": " " + pair["en"]} for pair in random_pairs(11, 20)]
TOKENIZER, TEACHER = byte_tokenizer(), "teacher_model_name_or_path"
TOKENS, load = len(TOKENIZER), transformers.AutoModelForCausalLM.from_pretrained
PAGE = (ROOT / "docs" / "distillation.md").read_text(encoding="utf-8")
EDITS = {section.splitlines()[0]: section for section in PAGE.split("\n### ")[1:]}
REVERSE, WITH_DATA = EDITS
SMALL_SLICES = prelude("import rawloop.loss; rawloop.loss.CPU_LOGITS = 2**11")  # about six targets


def save(folder, family="llama", padding=0, dtype=torch.float32, **options):
    TOKENIZER.save_pretrained(folder)
    config = tiny_config(family, TOKENS + padding, dropout=0.1, **options)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The teachers are wider than the student, have dropout, and have heads that are padded to other sizes."""
    folder = tmp_path_factory.mktemp("models")
    return {
        "student": save(folder / "student", padding=3, tie_word_embeddings=True),
        "llama": save(folder / "llama", padding=8, hidden_size=48),
        "bf16": save(folder / "bf16", dtype=torch.bfloat16, hidden_size=48),
        "fp16": save(folder / "fp16", "gpt2", dtype=torch.float16, hidden_size=48),
        "capped": save(folder / "capped", "gemma2", hidden_size=48, sliding_window=4, final_logit_softcapping=1.0),
        "padded rows": save(folder / "bloom", "bloom", hidden_size=48),
    }


@pytest.fixture
def flags(models, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    flags = {"model_name_or_path": models["student"], TEACHER: models["llama"], "output_dir": tmp_path / "run"}
    flags |= {"data_path": data, "eval_data_path": data, "mixed_precision": "no", "disable_dropout": True}
    flags |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_steps": 3, "logging_steps": 1}
    return flags | {"global_batch_size": 5, "per_device_train_batch_size": 2}


def plain_metrics(student, teacher, row, temperature=1.0, edit=None):
    """Return `[targets, 4]`: the loss, the KL, the student's own loss, and whether the two agree."""
    first = len(TOKENIZER(row["prompt"])["input_ids"])
    tokens = torch.tensor([*TOKENIZER(row["prompt"] + row["completion"])["input_ids"], TOKENIZER.eos_token_id])
    whole, theirs = (model(tokens[None]).logits[0, first - 1 : -1] for model in (student, teacher))
    ours, theirs, own_loss = (
        whole[:, :TOKENS],
        theirs[:, :TOKENS],
        F.cross_entropy(whole, tokens[first:], reduction="none"),
    )

    def kl(*pair):
        return torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=one) for one in pair))

    pair = (ours, theirs) if edit == REVERSE else (theirs, ours)
    loss = temperature**2 * kl(*(logits / temperature for logits in pair)) + 0.5 * own_loss * (edit == WITH_DATA)
    return torch.stack([loss, kl(theirs, ours), own_loss, ours.argmax(1) == theirs.argmax(1)], 1)


def plain_loop(student, flags, edit=None, first_step=0):
    """Train the student, and return each step's loss and each row's metrics at the end."""
    teacher = load(flags[TEACHER], dtype=torch.float32).requires_grad_(False)
    optimizer, losses = torch.optim.SGD(student.parameters(), lr=flags["learning_rate"]), []

    def metrics(rows):
        return [plain_metrics(student, teacher, ROWS[row], flags.get("temperature", 1), edit) for row in rows]

    for step in range(first_step, flags["max_steps"]):
        loss = torch.cat(metrics(rl.step_rows(step, size=len(ROWS), batch_size=5, seed=42)))[:, 0].mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
        losses.append((step + 1, loss.item()))
    with torch.no_grad():
        return losses, metrics(range(len(ROWS)))


def assert_same_weights(folder, student):
    torch.testing.assert_close(load(folder / "model").state_dict(), student.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "teacher", "changes", "edit"),
    [
        (1, "llama", {}, None),
        (2, "llama", {"temperature": 2.5, "per_device_train_batch_size": 1}, None),
        (2, "bf16", {"fsdp": True, "gradient_checkpointing": True, "per_device_train_batch_size": 1}, None),
        (1, "capped", {"temperature": 0.5}, REVERSE),
        (1, "padded rows", {"temperature": 2}, WITH_DATA),
    ],
    ids=str,
)
def test_the_update_and_the_metrics_are_a_plain_loops(ranks, teacher, changes, edit, flags, models, tmp_path):
    flags |= changes | {TEACHER: models[teacher]}
    script = tmp_path / DISTILL.name
    script.write_text(with_diffs(DISTILL.read_text(encoding="utf-8"), EDITS.get(edit, "")), encoding="utf-8")
    is_sharded = "assert {hasattr(weight, 'device_mesh') for weight in teacher.parameters()} == {args.fsdp}"
    train(edited(script, tmp_path, SMALL_SLICES, after("run.resume", is_sharded)), flags, ranks)
    student, out = load(models["student"]), flags["output_dir"]
    losses, by_row = plain_loop(student, flags, edit)
    torch.testing.assert_close(logged(out, "loss"), losses, rtol=2e-4, atol=0)
    assert_same_weights(out, student)
    names, results = ["loss", "kl", "student_loss", "agreement"], json.loads((out / "results.json").read_text())
    means = torch.cat(by_row).mean(0).tolist()
    assert [results[f"eval_{name}"] for name in names] == pytest.approx(means, rel=1e-3)
    for line, expected in zip(read_jsonl(out / "predictions.jsonl"), by_row, strict=True):
        assert [line[name] for name in names] == pytest.approx(expected.mean(0).tolist(), rel=1e-3)


@pytest.mark.parametrize("fsdp", [False, True])
def test_lora_trains_as_peft_does_in_a_plain_loop(fsdp, flags, models):
    peft = pytest.importorskip("peft")
    # The first step has the rate 0, so its checkpoint holds the adapter as it was drawn.
    lora = {"lora_r": 4, "fsdp": fsdp, "warmup_steps": 1, "lr_scheduler_type": "constant_with_warmup", "save_steps": 1}
    train(DISTILL, flags | lora, ranks=2)
    student = peft.PeftModel.from_pretrained(
        load(models["student"]), flags["output_dir"] / "checkpoint-1", is_trainable=True
    )
    losses, _ = plain_loop(student.eval(), flags, first_step=1)
    torch.testing.assert_close(logged(flags["output_dir"], "loss")[1:], losses, rtol=2e-4, atol=0)
    assert_same_weights(flags["output_dir"], student.merge_and_unload())


@pytest.mark.parametrize(("stored", "fsdp"), [("bf16", False), ("fp16", False), ("bf16", True)])
def test_under_bf16_a_teacher_stays_in_16_bits_and_the_losses_are_close(stored, fsdp, flags, models, tmp_path):
    flags |= {TEACHER: models[stored], "mixed_precision": "bf16", "fsdp": fsdp}
    is_narrow = "assert {weight.dtype for weight in teacher.parameters() if weight.ndim > 1} == {torch.bfloat16}"
    train(edited(DISTILL, tmp_path, after("run.resume", is_narrow)), flags, ranks=1 + fsdp)
    losses, _ = plain_loop(load(models["student"]), flags)
    torch.testing.assert_close(logged(flags["output_dir"], "loss"), losses, rtol=0.02, atol=0)


def test_neither_models_logits_are_held_whole(flags, monkeypatch):
    monkeypatch.setattr("rawloop.loss.CPU_LOGITS", 2**11)
    args = Args(**{name: str(flags[name]) for name in ("model_name_or_path", TEACHER, "data_path")}, eval_fraction=0)
    rows, _, tokenizer, config = lm_data.load_data(args)
    objective = Loss(
        load(args.model_name_or_path), distillation.load_teacher(args, tokenizer, config, torch.float32), 1
    )
    batch, sizes = rl.pack(rows, range(len(rows))), []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.ndim > 1 and result.shape[-1] in (TOKENS, TOKENS + 3, TOKENS + 8):
                sizes.append(result.numel())
            return result

    with Watch():
        objective(batch)
        objective.eval()(batch)
    assert max(sizes) < 2**12 < len(batch.targets) * TOKENS / 4


def test_a_teacher_that_finishes_its_logits_in_its_own_way_keeps_the_shards_in_step(flags, models, tmp_path):
    odd_head = """
import transformers
def forward(self, *args, stock=transformers.GPT2LMHeadModel.forward, **kwargs):
    output = stock(self, *args, **kwargs)
    output.logits = output.logits.sin()
    return output
transformers.GPT2LMHeadModel.forward = forward
"""
    flags |= {TEACHER: models["fp16"], "fsdp": True, "max_steps": 1}
    assert "all held at once" in train(edited(DISTILL, tmp_path, SMALL_SLICES, prelude(odd_head)), flags, ranks=2)
    student, teacher = load(models["student"]), load(models["fp16"], dtype=torch.float32)
    teacher.lm_head.register_forward_hook(lambda layer, inputs, logits: logits.sin())
    rows = rl.step_rows(0, size=len(ROWS), batch_size=5, seed=42)
    loss = torch.cat([plain_metrics(student, teacher, ROWS[row]) for row in rows])[:, 0].mean().item()
    assert logged(flags["output_dir"], "loss") == [(1, pytest.approx(loss, rel=2e-4))]


def test_another_teacher_is_another_run_but_a_moved_one_is_not(flags, models, tmp_path):
    mine = shutil.copytree(models["llama"], tmp_path / "teacher")
    flags |= {TEACHER: mine, "output_dir": None, "stop_after_step": 1}
    train(DISTILL, flags, cwd=tmp_path)
    (first,) = (tmp_path / "runs").iterdir()
    train(DISTILL, flags | {TEACHER: models["bf16"]}, cwd=tmp_path)
    assert len([*(tmp_path / "runs").iterdir()]) == 2
    save(mine, padding=8, hidden_size=48, initializer_range=0.2)
    assert f"another model than --{TEACHER}" in refused(DISTILL, flags, cwd=tmp_path)
    moved = {TEACHER: models["llama"], "output_dir": first, "stop_after_step": None}
    assert "after step 1" in train(DISTILL, flags | moved)


def without_weights(folder):
    (folder / "model.safetensors").unlink()
    return folder


def with_tokenizer(folder, change):
    content = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    change(content["model"])
    (folder / "tokenizer.json").write_text(json.dumps(content), encoding="utf-8")
    return without_weights(folder)


def swap_two(model):
    model["vocab"] |= {"x": model["vocab"]["y"], "y": model["vocab"]["x"]}


def without_merges(model):
    model["merges"] = []


BAD_TEACHERS = {
    "only one of them has 'x'": lambda folder: with_tokenizer(save(folder), swap_two),
    "splits text into other tokens": lambda folder: with_tokenizer(save(folder), without_merges),
    f"has rows for {TOKENS - 2} tokens": lambda folder: without_weights(save(folder, padding=-2)),
    "Give --max_length 16 or less": lambda folder: without_weights(save(folder, max_position_embeddings=16)),
    "has no trained lm_head": lambda folder: save_tiny(folder, "llama", transformers.AutoModel),
    "not a causal model": lambda folder: save(folder, "bert"),
    "no such folder": lambda folder: folder,
    "is missing": lambda folder: None,
}


@pytest.mark.parametrize("message", BAD_TEACHERS)
def test_a_teacher_that_does_not_fit_is_refused(message, flags, tmp_path):
    error = refused(DISTILL, flags | {TEACHER: BAD_TEACHERS[message](tmp_path / "teacher")})
    assert message in error and error.startswith(f"error: --{TEACHER}")


def test_a_teacher_with_more_tokens_in_the_students_padding_rows_can_be_used(flags, models, tmp_path):
    """As Qwen3 is for Qwen2.5. The other way round, the teacher could not read the student's rows."""
    later = shutil.copytree(models["llama"], tmp_path / "later")
    (tokenizer := byte_tokenizer()).add_tokens(["<think>", "</think>"]), tokenizer.save_pretrained(later)
    train(DISTILL, flags := flags | {TEACHER: later})
    plain_loop(student := load(models["student"]), flags)
    assert_same_weights(flags["output_dir"], student)
    swapped = {"model_name_or_path": later, TEACHER: models["student"], "output_dir": tmp_path / "no"}
    assert "only one of them has '<think>'" in refused(DISTILL, flags | swapped)


def test_a_teacher_that_splits_only_white_space_differently_gets_a_warning(flags, models, tmp_path):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("\n\n", "\n")
    tokenizer.save_pretrained(folder := shutil.copytree(models["llama"], tmp_path / "teacher"))
    assert "splits runs of white space differently" in train(DISTILL, flags | {TEACHER: folder, "max_steps": 1})


ON_POLICY = ROOT / "recipes" / "distill_on_policy.py"


def own_reply(student, teacher, row, step):
    """Return the reverse KL at each token of a plainly drawn reply, which a padding row ends."""
    prompt = TOKENIZER(ROWS[row]["prompt"])["input_ids"]
    student.generation_config.eos_token_id = [TOKENIZER.eos_token_id, *range(TOKENS, student.config.vocab_size)]
    reply = draw_plainly(student, prompt, [42, step, row], 0, 6, 0.8)
    logits = (model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :] for model in (student, teacher))
    return torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x[:, :TOKENS]) for x in logits))


@pytest.mark.parametrize(("ranks", "changes"), [(1, {}), (2, {"fsdp": True, "global_batch_size": 1})], ids=str)
def test_on_policy_is_a_plain_loop_and_resumes(ranks, changes, flags, tmp_path):
    flags["model_name_or_path"] = save(tmp_path / "student", padding=40)  # which the teacher lacks
    flags |= {"max_new_tokens": 6, "temperature": 0.8, **changes}
    train(ON_POLICY, flags | {"stop_after_step": 1}, ranks)
    assert "after step 1" in train(ON_POLICY, flags, ranks)
    student, teacher = load(flags["model_name_or_path"]), load(flags[TEACHER]).requires_grad_(False)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    for step, loss in logged(out := flags["output_dir"], "loss"):
        rows = rl.step_rows(step - 1, size=len(ROWS), batch_size=flags["global_batch_size"], seed=42)
        (expected := torch.cat([own_reply(student, teacher, row, step - 1) for row in rows]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
        assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_weights(out, student)
    held_out = [own_reply(student, teacher, row, 0).detach() for row in range(len(ROWS))]
    assert logged(out, "eval_kl") == [(3, pytest.approx(torch.cat(held_out).mean().item(), rel=1e-4))]
    assert [row["targets"] for row in read_jsonl(out / "predictions.jsonl")] == [*map(len, held_out)]
    assert min(map(len, held_out)) < 6


@pytest.mark.slow
def test_on_policy_learns_from_the_sample(tmp_path):
    train(ON_POLICY, {"output_dir": tmp_path, "eval_on_start": True, "mixed_precision": "no"})
    (_, kl_before), (_, kl) = logged(tmp_path, "eval_kl")
    assert kl < kl_before / 3


def test_a_new_student_takes_the_teachers_tokenizer_and_the_lowest_kl_is_best(flags):
    flags |= {"model_name_or_path": None, "scratch_width": 16, "metric_for_best_model": "kl"}
    train(DISTILL, flags | {"eval_steps": 1, "save_steps": 1})
    out = flags["output_dir"]
    assert transformers.AutoTokenizer.from_pretrained(out / "model").get_vocab() == TOKENIZER.get_vocab()
    scores = [kl for _, kl in logged(out, "eval_kl")]
    assert json.loads((out / "results.json").read_text())["eval_kl"] == min(scores) < scores[0]


def test_the_sample_learns(tmp_path):
    train(DISTILL, {"output_dir": tmp_path, "max_steps": 60, "eval_on_start": True, "mixed_precision": "no"})
    (_, kl_before), (_, kl) = logged(tmp_path, "eval_kl")
    assert kl < kl_before / 10 and logged(tmp_path, "eval_student_loss")[-1][1] < 1.5


def test_a_mix_of_datasets_is_refused_without_a_teacher(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "ba be bi"}] * 8)
    flags = {"datasets": f"{{own: {{data_path: {rows}}}}}", "output_dir": tmp_path / "run", "max_steps": 1}
    assert "--teacher_model_name_or_path is missing" in refused(ROOT / "recipes/distill.py", flags)
