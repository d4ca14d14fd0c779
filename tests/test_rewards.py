"""What GRPO's reward is given: rows that have an answer, and replies whose reasoning is told apart."""

import shutil

import pytest
import torch
import transformers
from edits import after, edited, prelude
from launch import GRPO, ROOT, assert_same_run, read_jsonl, refused, train
from parrot import save_parrot, template_named
from text_cases import ROWS_FOR_ANY_RECIPE, SAMPLING
from tiny import byte_tokenizer, tiny_config, write_jsonl
from variants import swept

from rawloop import UsageError
from rawloop.recipes import grpo
from rawloop.text import answers, prompts, rewards
from rawloop.text.chat.reasoning import read_reply, tags_of

DOZEN = {"question": "How many eggs are in a dozen?", "answer": "12"}
OWN = "{% for m in messages %}{{ m.role }}: THOUGHT{{ m.content }}</s>{% endfor %}"
OWN += "{{ 'assistant: OPEN' if add_generation_prompt }}"


def evaluated(model, rows, folder, script=GRPO):
    flags = {"model_name_or_path": model, "do_train": False, "mixed_precision": "no", "max_new_tokens": 6}
    train(script, flags | {"eval_data_path": write_jsonl(folder / "rows.jsonl", rows), "output_dir": folder / "run"})
    return read_jsonl(folder / "run/predictions.jsonl")


@pytest.mark.parametrize(
    ("name", "pieces", "options"),
    [
        ("qwen3", ["<think>", r"It could be \boxed{12}, or", " hmm"], {"stops": False}),
        ("qwen3_thinking_2507", [r"It could be \boxed{12}, or", " hmm"], {"stops": False}),
        (
            "gemma4",
            ["<|channel>", "thought\nFirst \\boxed{12}.", "<channel|>", "It is 15."],
            {"special": ["<turn|>", "<|tool_response>"]},
        ),
    ],
)
def test_a_number_in_a_thought_earns_nothing(name, pieces, options, tmp_path):
    model = save_parrot(tmp_path / "model", pieces, template_named(name), **options)
    twelve, fifteen = evaluated(model, [DOZEN, DOZEN | {"answer": "15"}], tmp_path)
    assert twelve["text"].startswith("".join(pieces)) and (twelve["reward"], fifteen["reward"]) == (0, name == "gemma4")


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("qwen3", "<think>", "</think>"),
        ("deepseek_r1_distill", "", "</think>"),
        ("gemma4_v2", "<|channel>thought\n", "<channel|>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]"),
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("inkling", "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
        ("muse_spark", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("written", "◁a▷", "◁/a▷"),
        ("written and opened", "", "<|done|>"),
        ("only opened", "", "</seed:think>"),
    ],
)
def test_reasoning_is_found_in_the_tags_of_any_template(name, opening, closing):
    made_up = {
        "written": ("{{ '◁a▷' + m.reasoning_content + '◁/a▷' if m.reasoning_content }}", ""),
        "written and opened": ("{{ '<|hm|>' + m.reasoning_content + '<|done|>' if m.reasoning_content }}", "<|hm|>"),
        "only opened": ("", "<seed:think>"),
    }.get(name)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        OWN.replace("THOUGHT", made_up[0]).replace("OPEN", made_up[1]) if made_up else template_named(name)
    )
    question = [{"role": "user", "content": "Use <think> tags. How many?"}]
    prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)

    def paid(text):
        reply = read_reply(text, prompt, tags_of(tokenizer))
        return [number for number in (12, 15) if grpo.reward(reply, {"answer": number})]

    assert paid(opening + r"Maybe \boxed{12}") == []
    assert paid(opening + r"Maybe \boxed{12}" + closing + "15") == [15]
    assert paid("It is 15.") == ([15] if opening else [])


def test_the_final_answer_field_counts_and_not_the_prose_beside_it(tmp_path):
    rows = [
        {"question": "Edges of a cube?", "solution": ["Twelve, as each lies on 2 faces."], "final_answer": ["12"]},
        {"question": "Corners of a cube?", "solution": ["Eight, and its edges are 12."], "final_answer": ["8"]},
    ]
    model = save_parrot(tmp_path / "model", [r"That makes \boxed{12}."], template_named("qwen3"))
    assert [reply["reward"] for reply in evaluated(model, rows, tmp_path)] == [1, 0]
    own = edited(GRPO, tmp_path, prelude("def reward(reply, row): return answers.same_value(reply, row['mine'])"))
    (tmp_path / "own").mkdir()
    rows = [{"question": "?", "mine": mine} for mine in ("12", "8")]
    assert [reply["reward"] for reply in evaluated(model, rows, tmp_path / "own", own)] == [1, 0]


def loaded(rows, folder, reward=grpo.reward):
    path = write_jsonl(folder / "rows.jsonl", rows)
    args = grpo.Args(data_path=str(path), eval_fraction=0.0, scratch_vocab_size=300)
    return prompts.load_data(args, max_new_tokens=4, reward=reward)[0]


BAD = [{"prompt": "a"}, {"prompt": "b", "solution": "So there are 12."}, {"prompt": "c", "answer": "1}{2"}]
GOOD = [{"prompt": f"Say {number}", "answer": str(number)} for number in range(27)]


def test_a_tenth_of_the_rows_may_lack_an_answer_and_are_dropped(tmp_path, capsys):
    data = loaded([*GOOD[:4], *BAD, *GOOD[4:]], tmp_path)
    assert [rewards.fields(data, row)["answer"] for row in range(len(data))] == [row["answer"] for row in GOOD]
    assert "27 rows, 3 dropped for having no answer" in data.summary()
    assert "rows.jsonl, line 5: The reward function needs" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"3 of 29 rows have no answer. The first is .*rows.jsonl, line 27"):
        loaded([*GOOD[1:], *BAD], tmp_path)


def test_only_rows_whose_answer_the_reward_asks_for_are_dropped(tmp_path):
    seen = []
    assert len(loaded(BAD, tmp_path, lambda reply, row: seen.append(row) or 0)) == 3 and len(seen) == 1
    data = loaded([*BAD, *GOOD], tmp_path, lambda reply, row: row["prompt"] == "b" or answers.right_answer(row))
    assert len(data) == 28


def test_a_file_of_prose_is_refused_before_the_model_loads_and_can_be_previewed(tmp_path):
    model = save_parrot(tmp_path / "model", ["12"], None)
    (model / "model.safetensors").unlink()
    flags = {"model_name_or_path": model, "data_path": write_jsonl(tmp_path / "rows.jsonl", [GOOD[0], BAD[1]])}
    assert "line 2: The solution 'So there are 12.'" in refused(GRPO, flags | {"output_dir": tmp_path / "run"})
    assert "1 of 2 rows have no answer" in train(GRPO, flags | {"preview": True})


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


@pytest.mark.parametrize(("fault", "named"), [("exit()", "SystemExit"), swept("1 / 0", "ZeroDivisionError")])
def test_a_reward_that_fails_on_one_rank_saves_the_last_step_and_fails_all(fault, named, lm_flags, tmp_path):
    arm = after("seed_step", "if step == 2 and os.path.exists('faulty'): open('armed', 'w').close()")
    script = edited(GRPO, tmp_path, prelude(FAILS_ONCE.format(fault)), arm)
    patience = "run.exits.SECONDS_TO_LET_RANK_ZERO_SPEAK = 0\n    with status(), run.clean_exit()"
    script.write_text(script.read_text().replace("with run.clean_exit()", patience))
    lm_flags |= SAMPLING
    (tmp_path / "faulty").touch()
    output = train(script, lm_flags, ranks=2, cwd=tmp_path)
    assert output.count("status 2") == 2 and "rows.jsonl, line " in output and "failed on the reply '" in output
    assert named in output and "in reward\n" in output and "rewards.py" not in output
    (tmp_path / "faulty").unlink(), (tmp_path / "armed").unlink()
    assert "after step 2" in train(script, lm_flags, ranks=2, cwd=tmp_path)
    train(script, lm_flags | {"output_dir": tmp_path / "unbroken"}, ranks=2, cwd=tmp_path)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_row_whose_answer_cannot_be_read_is_refused_before_the_model_loads(lm_flags, llama_folder, tmp_path):
    rows = [*ROWS_FOR_ANY_RECIPE[:5], {"prompt": "ba", "solution": "a dog"}, {"prompt": "be", "solution": "a cat"}]
    lm_flags["model_name_or_path"] = shutil.copytree(
        llama_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("model.*")
    )
    message = refused(GRPO, lm_flags | SAMPLING | {"data_path": write_jsonl(tmp_path / "some.jsonl", rows)})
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
    lm_flags = {"model_name_or_path": saying(tmp_path / "model", pieces), "do_train": False, "max_new_tokens": 8}
    for name, wanted in expected.items():
        data = ROOT / f"tests/faults/answer-{name}.jsonl"
        train(GRPO, lm_flags | {"eval_data_path": data, "output_dir": tmp_path / name})
        replies = read_jsonl(tmp_path / name / "predictions.jsonl")
        assert [(reply["text"], reply["reward"]) for reply in replies] == [("".join(pieces), one) for one in wanted]
