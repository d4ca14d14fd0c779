"""What GRPO's reward is given: rows that have an answer, and replies whose reasoning is told apart."""

import pytest
from edits import edited, prelude
from launch import GRPO, read_jsonl, refused, train
from parrot import save_parrot, template_named
from tiny import byte_tokenizer, write_jsonl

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
