"""No run ends with a wrong result and status 0."""

import json
import math
import os
import shutil
import sys
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from edits import after, edited, prelude, wrap
from launch import (
    CAUSAL_LM,
    CLASSIFY,
    DPO,
    GENERATE,
    GRPO,
    LOMO,
    MINIMAL_LM,
    REWARD_MODEL,
    ROOT,
    assert_same_run,
    logged,
    on_ranks,
    read_jsonl,
    refused,
    train,
)
from launch import run as run_command
from tiny import WORDS, byte_tokenizer, random_pairs, save_tiny, tiny_config, write_jsonl

import rawloop as rl
from rawloop import run
from rawloop.text import label_logits, pack_labelled

ROWS = [
    {
        "prompt": pair["zh"],
        "completion": " " + pair["en"],
        "chosen": " " + pair["en"],
        "rejected": " ku ku",
        "label": at % 2,
    }
    | {"text": pair["en"], "answer": 7, "wanted": WORDS[at][0]}
    for at, pair in enumerate(random_pairs(8, 8))
]
OWN_REWARD = 'def reward(reply, row): return float(row["wanted"] in reply)'


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", dropout=0.0)


@pytest.fixture
def flags(start, tmp_path):
    flags = {"model_name_or_path": start, "data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS), "max_steps": 3}
    flags |= {"eval_fraction": 0, "mixed_precision": "no", "global_batch_size": 4, "learning_rate": 0.01}
    return flags | {"output_dir": tmp_path / "run", "logging_steps": 1}


SAMPLING = {"num_generations": 4, "max_new_tokens": 6}
ONLY_IN_FULL_RECIPES = {"eval_fraction": None, "logging_steps": None}


@pytest.mark.parametrize(
    ("script", "call", "changes"),
    [(CAUSAL_LM, "net", {}), (LOMO, "objective", {"max_grad_norm": 0}), (MINIMAL_LM, "net", ONLY_IN_FULL_RECIPES)],
    ids=["causal_lm", "lomo", "minimal_lm"],
)
@pytest.mark.parametrize(("steps", "last"), [(3, 3), (30, 20)])
def test_a_run_without_a_gradient_stops_at_step_20_or_its_end(script, call, changes, steps, last, flags, tmp_path):
    copy = edited(script, tmp_path, wrap(call, "0 * {}"), after("seed_step", "print('began', step + 1)"))
    output = train(copy, flags | changes | {"max_steps": steps}, succeeds=False)
    assert "Nothing has been learnt" in output and not (tmp_path / "run/model").exists()
    assert output.count("began ") == last


@pytest.mark.parametrize("learns_at", [None, 0])
def test_a_restart_remembers_whether_there_has_been_a_gradient(learns_at, flags, tmp_path):
    script = edited(CAUSAL_LM, tmp_path, wrap("net", f"(step == {learns_at}) * {{}}"))
    train(script, flags | {"stop_after_step": 2})
    assert ("Nothing has been learnt" in train(script, flags, succeeds=learns_at == 0)) == (learns_at is None)


def test_a_run_whose_every_step_is_skipped_fails(flags, tmp_path):
    assert "No step's gradient was finite" in refused(edited(CAUSAL_LM, tmp_path, wrap("net", "torch.nan * {}")), flags)


def test_grpo_with_equal_rewards_fails_although_it_has_a_kl_term(flags, tmp_path):
    script = edited(GRPO, tmp_path, prelude("def reward(reply, row): return 0.1"))
    assert "all replies got the same reward" in refused(script, flags | SAMPLING | {"beta": 0.1, "weight_decay": 0.1})


FAILS_ONCE = """
import contextlib, os
def reward(reply, row):
    if os.path.exists("armed") and os.environ.get("RANK") == "1":
        {}
    return torch.tensor([row["wanted"] in reply])

@contextlib.contextmanager
def status():  # prints each rank's, so that no rank is ended because another has failed
    try:
        yield
    except SystemExit as stop:
        print("status", stop.code)
"""


@pytest.mark.parametrize(("fault", "named"), [("exit()", "SystemExit"), ("1 / 0", "ZeroDivisionError")])
def test_a_reward_that_fails_on_one_rank_saves_the_last_step_and_fails_all(fault, named, flags, tmp_path):
    arm = after("seed_step", "if step == 2 and os.path.exists('faulty'): open('armed', 'w').close()")
    script = edited(GRPO, tmp_path, prelude(FAILS_ONCE.format(fault)), arm)
    patience = "run.exits.SECONDS_TO_LET_RANK_ZERO_SPEAK = 0\n    with status(), run.clean_exit()"
    script.write_text(script.read_text().replace("with run.clean_exit()", patience))
    flags |= SAMPLING
    (tmp_path / "faulty").touch()
    output = train(script, flags, ranks=2, cwd=tmp_path)
    assert output.count("status 2") == 2 and "rows.jsonl, line " in output and "failed on the reply '" in output
    assert named in output and "in reward\n" in output and "rewards.py" not in output
    (tmp_path / "faulty").unlink(), (tmp_path / "armed").unlink()
    assert "after step 2" in train(script, flags, ranks=2, cwd=tmp_path)
    train(script, flags | {"output_dir": tmp_path / "unbroken"}, ranks=2, cwd=tmp_path)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_row_whose_answer_cannot_be_read_is_refused_before_the_model_loads(flags, start, tmp_path):
    rows = [*ROWS[:5], {"prompt": "ba", "solution": "a dog"}, {"prompt": "be", "solution": "a cat"}]
    flags["model_name_or_path"] = shutil.copytree(start, tmp_path / "bare", ignore=shutil.ignore_patterns("model.*"))
    message = refused(GRPO, flags | SAMPLING | {"data_path": write_jsonl(tmp_path / "some.jsonl", rows)})
    assert "some.jsonl, line 6" in message and "'a dog'" in message


def saying(folder, pieces):
    """Save a model that answers any prompt with these pieces, and then stops. Those in angle brackets are special."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([transformers.AddedToken(piece, special=piece[0] == "<") for piece in pieces])
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", len(tokenizer)))
    for weight in model.parameters():
        weight.data.fill_(weight.ndim == 1)
    inputs, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    inputs[:, 0] = 1
    for place, token in enumerate([*tokenizer.convert_tokens_to_ids(pieces), tokenizer.eos_token_id]):
        head[token, place], inputs[token] = 10, torch.eye(32)[place + 1]
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([r"It is \boxed{\frac{1}{2}}"], {"fraction": [1, 0, 0, 1], "in-solution": [1, 0], "nested": [1, 0]}),
        (["The answer is B"], {"letter": [1, 0]}),
        (["<think>", "3 and 4 make", "</think>", "So: 7"], {"with-tags": [1]}),
    ],
    ids=["half", "letter", "tags"],
)
def test_the_reward_gets_the_whole_reply_and_the_rows_answer(pieces, expected, tmp_path):
    flags = {"model_name_or_path": saying(tmp_path / "model", pieces), "do_train": False, "max_new_tokens": 8}
    for name, rewards in expected.items():
        data = ROOT / f"tests/faults/answer-{name}.jsonl"
        train(GRPO, flags | {"eval_data_path": data, "output_dir": tmp_path / name})
        replies = read_jsonl(tmp_path / name / "predictions.jsonl")
        assert [(reply["text"], reply["reward"]) for reply in replies] == [("".join(pieces), one) for one in rewards]


def test_an_edit_of_a_module_that_the_script_imports_is_an_edit_of_the_run(flags, tmp_path):
    (tmp_path / "mine").mkdir()
    code = "def score(reply, row):\n    from .sign import SIGN\n    return SIGN * (row['wanted'] in reply)"
    (tmp_path / "mine/__init__.py").write_text(code)
    (sign := tmp_path / "mine/sign.py").write_text("SIGN = 1")
    script = edited(GRPO, tmp_path, prelude(f"sys.path.append({str(tmp_path)!r})\nfrom mine import score as reward"))
    train(script, flags | SAMPLING | {"stop_after_step": 1})
    sign.write_text("SIGN = 1  # a comment is no edit")
    assert "after step 1" in train(script, flags | SAMPLING | {"stop_after_step": 2})
    sign.write_text("SIGN = -1")
    assert "a module of yours" in refused(script, flags | SAMPLING)
    assert "after step 2" in train(script, flags | SAMPLING | {"resume_edited": True})


def results_in(folder):
    newest = max(folder.rglob("results.json"), key=lambda path: path.stat().st_mtime_ns)
    return {name: value for name, value in json.loads(newest.read_text()).items() if name != "step"}


def test_a_dpo_model_is_scored_against_the_reference_that_it_was_trained_with(flags, start, tmp_path):
    flags["model_name_or_path"] = base = shutil.copytree(start, tmp_path / "base")
    train(DPO, flags | {"eval_fraction": None, "eval_data_path": flags["data_path"]})
    expected, tuned = results_in(tmp_path / "run"), tmp_path / "run/model"
    assert expected["eval_loss"] < math.log(2) - 0.05
    scoring = {"do_train": False, "eval_data_path": flags["data_path"], "mixed_precision": "no"}
    for model, folder in ((tuned, "apart"), (tuned, "run"), (base, "run")):
        train(DPO, scoring | {"model_name_or_path": model, "output_dir": tmp_path / folder})
        assert results_in(tmp_path / folder) == pytest.approx(expected, abs=1e-5)
    scoring["output_dir"] = tmp_path / "other"
    assert "cannot be scored against itself" in refused(DPO, scoring | {"model_name_or_path": base})
    save_tiny(base, "llama", initializer_range=0.2)
    assert "has changed or gone. Give --ref_model" in refused(DPO, scoring | {"model_name_or_path": tuned})
    train(DPO, scoring | {"model_name_or_path": tuned, "ref_model_name_or_path": start})
    assert results_in(tmp_path / "other") == pytest.approx(expected, abs=1e-5)


def test_dpo_resumes_once_its_reference_has_gone(flags, tmp_path):
    flags["ref_model_name_or_path"] = save_tiny(tmp_path / "reference", "gpt2")
    train(DPO, flags | {"output_dir": tmp_path / "unbroken"})
    train(DPO, flags | {"stop_after_step": 1})
    shutil.rmtree(tmp_path / "reference")
    assert "after step 1" in train(DPO, flags)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_field_of_ones_own_is_never_taken_for_an_alias():
    @dataclass
    class Mine:
        bf16: bool = False
        fp16: str = ""
        warmup: float = 0.0
        local_rank: int = 0

    argv = ["--bf16", "--fp16", "half", "--warmup", "0.5", "--local_rank", "3"]
    assert run.parse_settings(Mine, argv) == Mine(True, "half", 0.5, 3)


def test_a_setting_that_a_checkpoint_lacks_passes_only_when_it_is_not_set(tmp_path):
    model = torch.nn.Linear(2, 2)
    rl.save_checkpoint(tmp_path, 1, model, settings={"rate": 1})
    assert rl.load_checkpoint(tmp_path, model, settings={"rate": 1, "smoothing": None}) == 1
    with pytest.raises(rl.UsageError, match=r"smoothing: was not set, now 0\.1"):
        rl.load_checkpoint(tmp_path, model, settings={"rate": 1, "smoothing": 0.1})


def test_a_flag_that_is_newer_than_a_run_must_keep_its_default(tmp_path):
    released = ROOT / "tests/released"
    case = json.loads((released / "0.1/cases.json").read_text())["causal_lm"]
    shutil.copytree(f"{released}/inputs", tmp_path / "inputs")
    shutil.copytree(f"{released}/0.1/stopped/{case['folder']}", tmp_path / "run")
    flags = case["flags"] | {"output_dir": "run", "min_lr_ratio": 0.5}
    assert "min_lr_ratio: was 0.0, now 0.5" in refused(CAUSAL_LM, flags, cwd=tmp_path)


def test_a_folder_with_a_model_of_unknown_settings_is_refused(flags):
    run.export_model(flags["output_dir"], torch.nn.Linear(2, 2))
    assert "has no record of its settings" in refused(CAUSAL_LM, flags)


def mixture(folder, weight):
    byte_tokenizer().save_pretrained(folder)
    routers = {"output_router_logits": bool(weight), "router_aux_loss_coef": weight, "num_local_experts": 4}
    config = tiny_config("mixtral", len(byte_tokenizer()), **routers)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def first_loss(script, flags, folder, weight):
    flags = flags | {
        "model_name_or_path": mixture(folder / f"mix{weight}", weight),
        "output_dir": folder / f"run{weight}",
    }
    return float(train(script, flags | {"max_steps": 1}).partition(" loss ")[2].split()[0])


@pytest.mark.parametrize("script", [CAUSAL_LM, DPO, GRPO, MINIMAL_LM], ids=lambda path: path.stem)
def test_the_router_loss_is_added(script, flags, tmp_path):
    if script == GRPO:
        script, flags = edited(GRPO, tmp_path, prelude(OWN_REWARD)), flags | SAMPLING | {"beta": 0.1}
    flags |= ONLY_IN_FULL_RECIPES if script == MINIMAL_LM else {}
    flags |= {"eval_fraction": 0.3, "max_new_tokens": 3} if script == CAUSAL_LM else {}  # it samples too
    without, added = (first_loss(script, flags | {"disable_dropout": True}, tmp_path, weight) for weight in (0.0, 0.5))
    # Mixtral's measure is the two experts that a token takes when the load is even, and at most all four.
    assert 0.5 * 1.9 < added - without < 0.5 * 4


@pytest.mark.parametrize("script", [REWARD_MODEL, CLASSIFY], ids=lambda path: path.stem)
def test_a_router_loss_that_cannot_be_added_is_refused_and_the_advice_works(script, flags, tmp_path):
    flags["model_name_or_path"] = mixture(tmp_path / "mix", 0.5)
    assert "cannot add" in refused(script, flags)
    train(script, flags | {"config_name": mixture(tmp_path / "plain", 0.0) / "config.json"})


def test_generate_gives_a_reward_models_score(flags, tmp_path):
    train(REWARD_MODEL, flags | {"eval_fraction": None, "eval_data_path": flags["data_path"]})
    texts = [ROWS[1]["prompt"] + ROWS[1][side] for side in ("chosen", "rejected")]
    train(GENERATE, {"model_name_or_path": tmp_path / "run/model", "prompt": texts, "output_path": tmp_path / "out"})
    chosen, rejected = (line["score"] for line in read_jsonl(tmp_path / "out"))
    assert chosen - rejected == pytest.approx(read_jsonl(tmp_path / "run/predictions.jsonl")[1]["margin"], abs=1e-4)


def test_ranks_may_log_different_terms(flags, tmp_path):
    own_term = "if rank == 1: log.add(torch.zeros(()), targets=0, rows=0, micro_batches=0, odd=2 * targets)"
    train(edited(CAUSAL_LM, tmp_path, after("scaler.unscale_", own_term)), flags, ranks=2)
    assert logged(tmp_path / "run", "odd") == [(1, 2), (2, 2), (3, 2)]


def speak_in_a_group_of_ones_own():
    rank = int(os.environ.pop("RANK"))  # as under mp.spawn
    del os.environ["LOCAL_RANK"]
    dist.init_process_group("gloo", rank=rank, world_size=2)
    rl.say(f"said by {rl.ddp_setup()[0]}")
    dist.barrier()


def test_only_rank_zero_speaks_whoever_started_the_ranks():
    output = on_ranks(2, speak_in_a_group_of_ones_own)
    assert "said by 0" in output and "said by 1" not in output


def test_lomo_trains_a_classifier_as_sgd_does():
    ours, plain = (transformers.AutoModelForSequenceClassification.from_config(tiny_config("bert")) for _ in range(2))
    tokens, labels = torch.tensor([[5, 6, 7], [8, 9, 5]]), torch.tensor([0, 1])
    batch = pack_labelled({"input_ids": tokens, "labels": labels[:, None]}, [0, 1])
    rl.lomo_backward(F.cross_entropy(label_logits(ours, batch), batch.targets), rl.Lomo(ours.parameters(), 0.5))
    plain(tokens, labels=labels).loss.backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


LAST_SAVE_FAILS = """
import torch, rawloop as rl
rl.checkpoint.writer.BACKGROUND_BYTES = 0
model = torch.nn.Linear(2, 2)
model.weight.data.fill_(torch.nan)
rl.save_checkpoint("run", 1, model, background=True)
"""


def test_a_failed_last_save_fails_the_process_even_if_nothing_waits_for_it(tmp_path):
    assert "error: Could not save" in run_command([sys.executable, "-c", LAST_SAVE_FAILS], succeeds=False, cwd=tmp_path)


def test_waiting_for_a_save_raises_its_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rawloop.checkpoint.writer.BACKGROUND_BYTES", 0)
    exec(LAST_SAVE_FAILS)
    with pytest.raises(rl.UsageError, match="is not finite"):
        rl.wait_for_save()
