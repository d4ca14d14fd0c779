"""Pairs and prompts as people write them: each is read as it is meant, or refused by name."""

import json
import re

import pytest
import transformers
from chat_cases import ASK, END, FRENCH, NO, TREE, YES, asking, turn
from tiny import write_jsonl

from rawloop import UsageError
from rawloop.data.cache import WHERE
from rawloop.recipes import causal_lm, dpo, grpo
from rawloop.text import lm_data, preferences, prompts


@pytest.fixture
def pairs(file_flags):
    """Return each pair's prompt, and the runs of tokens that are scored in each answer."""

    def call(*data, **changes):
        call.rows, call.valid, tokenizer, _ = preferences.load_data(dpo.Args(**file_flags(*data, **changes)))
        found = []
        for row in range(len(call.rows)):
            batch = preferences.pack_pairs(call.rows, [row])
            found.append([tokenizer.decode(call.rows["input_ids"][row][: call.rows["parts"][row][0]].tolist())])
            found[-1] += [tokenizer.decode(batch.targets[batch.target_rows == side]) for side in (0, 1)]
        return found

    return call


@pytest.fixture
def asked(file_flags):
    def call(*data, **changes):
        call.rows, _, tokenizer, _ = prompts.load_data(grpo.Args(**file_flags(*data, **changes)), max_new_tokens=20)
        return [tokenizer.decode(tokens.tolist()) for tokens in call.rows["input_ids"]]

    return call


PAIRS = {
    "pair-later-turns": [
        [asking(("user", "Book me a table.")), f"For how many?{END}Booked for six.", f"No.{END}Because."]
    ],
    "pair-empty-system": [
        [asking(("system", "Be brief."), TREE), "Oak.", "Granite."],
        [asking(("user", "Name a fish.")), "Cod.", "Wren."],
    ],
    "pair-own-stop": [["<s>" + asking(("user", "Name a bird.")), "Heron.", "Trout."]],
    "pair-alpaca": [
        [
            asking(("user", "Which language do you know best?"), ("assistant", "French."), FRENCH),
            "La porte est ouverte.",
            "The door is shut.",
        ]
    ],
    "pair-sharegpt": [[asking(TREE, ("assistant", "Oak."), ("user", "And another?")), "Birch.", "Oak again."]],
    "pair-prompt-beside-chats": [[asking(("system", "Answer in French."), TREE), "Le chêne.", "The oak."]],
}


@pytest.mark.parametrize("name", PAIRS)
def test_only_the_assistants_words_of_a_pair_are_scored(name, pairs):
    assert pairs(f"{name}.jsonl") == [[prompt, good + END, bad + END] for prompt, good, bad in PAIRS[name]]
    assert "not used" not in pairs.rows.summary()


def test_a_pairs_call_is_scored_and_its_result_is_only_read(pairs, capsys, chat_model):
    ((_, chosen, _),) = pairs("pair-tool-result.jsonl", "qwen2_5")
    assert (
        chosen
        == f'<tool_call>\n{{"name": "tide_at", "arguments": {{"port": "Oban"}}}}\n</tool_call>{END}Just after two.{END}'
    )
    preferences.preview(pairs.rows, transformers.AutoTokenizer.from_pretrained(chat_model))
    assert re.search(r"\]\]\n[^\[]*tide table says 14:05[^\[]*\[\[Just", capsys.readouterr().out)


def test_a_pairs_reasoning_is_scored_in_each_turn_or_counted_as_left_out(pairs):
    assert pairs("pair-reasoning.jsonl")[0][1:] == [f"No.{END}", f"Yes.{END}"]
    assert "1 whose reasoning the chat template leaves out" in pairs.rows.summary()
    ((_, chosen, _),) = pairs("pair-reasoning-two-turns.jsonl", "qwen3")
    assert "Seven times thirteen" in chosen and "Nothing up to nine" in chosen and "And 97" not in chosen
    assert len(pairs.rows["branches"][0]) == 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "ba", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]},
        {"conversations": [{"from": "Human:", "value": "ba"}], "chosen": YES, "rejected": NO},
        {"context": [ASK], "chosen": YES, "rejected": NO},
        {"input": "ba", "chosen": "be", "rejected": "bi"},
        {"instruction": "ba", "chosen": f"be{END}\n", "rejected": "bi"},
        {"question": json.dumps([ASK]), "chosen": json.dumps([YES]), "rejected": "bi"},
    ],
    ids=lambda row: next(iter(row)),
)
def test_other_forms_of_a_pair(row, pairs):
    assert pairs([row]) == [[asking(("user", "ba")), f"be{END}", f"bi{END}"]]


def test_whole_texts_do_not_get_their_prompt_twice_and_an_instruction_can_stay_bare(pairs):
    expected = [["<s>ba da", f" be{END}", f" go{END}"]]
    assert pairs([{"prompt": "ba da", "chosen": "ba da be", "rejected": "ba da go"}]) == expected
    assert pairs([{"question": "ba da", "chosen": " be", "rejected": " go"}], apply_chat_template=False) == expected


def test_training_and_evaluation_files_are_read_alike(pairs, file_flags, tmp_path):
    row = {"prompt": "ba", "chosen": "be", "rejected": "bi", "completion": "be"}
    other = {"eval_data_path": str(write_jsonl(tmp_path / "eval.jsonl", [row | {"system": "bo"}]))}
    assert pairs([row], **other)[0][0] == asking(("user", "ba"))
    rows, _, tokenizer, _ = lm_data.load_data(causal_lm.Args(**file_flags([row], **other)))
    assert tokenizer.decode(rows["input_ids"][0].tolist()).startswith(asking(("user", "ba")))


PLAIN = {"prompt": "ba", "chosen": " be", "rejected": " bi"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("pair-tool-call.jsonl", "no way to write tool calls"),
        ("pair-image.jsonl", "line 1: the row has images"),
        ([PLAIN, PLAIN | {"video": "a.mp4"}], "line 2: the row has video"),
        ([PLAIN | {"input": "bo"}], "the row has input, which is not in its prompt"),
        ([PLAIN | {"tools": [{"name": "tide_at"}]}], "leaves out a row's tools"),
        ([PLAIN | {"chat_template_kwargs": {"chat_template": "x"}}], "may not set chat_template"),
        ([PLAIN | {"chosen": json.dumps([YES]), "rejected": json.dumps([NO])}], "messages as text"),
        ([{"prompt": "bo", "chosen": [ASK, YES], "rejected": [ASK, NO]}], "the prompt differs from the start"),
        ([PLAIN | {"messages": [ASK | {"content": "bo"}]}], "the prompt differs from the row's messages"),
    ],
)
def test_what_a_pair_would_lose_is_refused_by_name(data, message, pairs):
    with pytest.raises(UsageError, match=message):
        pairs(data)


ANSWERS = {"chosen": " blue today.", "rejected": " green today."}


@pytest.mark.parametrize("lacking", [{}, {"prompt": None}, {"prompt": ""}, {"prompt": " "}], ids=str)
@pytest.mark.parametrize("beside", [{}, {"system": "Be brief."}, {"history": [["ba", "be"]]}], ids=str)
def test_a_pair_without_the_prompt_that_the_others_have_is_dropped_and_counted(lacking, beside, file_flags):
    rows = [ANSWERS | beside | lacking, ANSWERS | {"prompt": "Grass is"}, ANSWERS | {"prompt": "Snow is"}]
    pairs, *_ = preferences.load_data(dpo.Args(**file_flags(rows)))
    assert len(pairs) == 2 and pairs.counts["dropped for an empty prompt"] == 1


def test_pairs_that_bring_their_own_prompt_are_kept(file_flags):
    whole = [{"chosen": [ASK, YES], "rejected": [ASK, NO]}, {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}]
    for rows in (whole, [{"prompt": "", "chosen": "ba be", "rejected": "ba bi"}] * 2):
        assert len(preferences.load_data(dpo.Args(**file_flags(rows)))[0]) == 2


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (
            "prompt-empty-system.jsonl",
            [[("system", "Be brief."), ("user", "What is 2 + 6?")], [("user", "What is 9 - 4?")]],
        ),
        ("prompt-alpaca.jsonl", [[("user", "Add the numbers.\n12 and 30")]]),
        (
            "body-and-question.json",
            [[("user", "A shelf holds 14 jars. Five are taken down.\nHow many jars are left?")]],
        ),
        ([{"messages": [ASK, YES], "answer": 1}], [[("user", "ba")]]),
        (
            [{"problem": "ba", "messages": [{"role": "system", "content": "bo"}, ASK, YES]}],
            [[("system", "bo"), ("user", "ba")]],
        ),
    ],
)
def test_a_prompt_has_all_its_parts(data, expected, asked):
    assert asked(data) == [asking(*turns) for turns in expected]


def test_a_prompt_follows_its_templates_options_and_refuses_what_it_would_lose(asked, tmp_path):
    (tmp_path / "a.csv").write_text("question,enable_thinking\nba,False\n")
    for data in ("prompt-no-thinking.jsonl", tmp_path / "a.csv"):
        assert asked(data, "qwen3")[0].endswith("assistant\n<think>\n\n</think>\n\n")
    with pytest.raises(UsageError, match="line 1: the row has image,"):
        asked("prompt-image.jsonl")
    rows = [{"question": "ba", "choices": ["be", "bi"], "answer": "A"}]
    with pytest.raises(UsageError, match=r"the row has choices.*--prompt_column question"):
        asked(rows)
    assert asked(rows, prompt_column="question") == [asking(("user", "ba"))]


def test_a_prompts_other_parts_are_found_below_a_heading_of_several_cells(asked, tmp_path):
    (tmp_path / "a.csv").write_text("Task,,Result\ninstruction,input,answer\nba,be,1\n")
    assert asked(tmp_path / "a.csv") == [asking(("user", "ba\nbe"))] and prompts.fields(asked.rows, 0)["answer"] == "1"


def test_a_prompt_knows_its_file_and_line_wherever_the_file_moves(asked, tmp_path):
    digests = set()
    for name, blank in (("a", ""), ("b", ""), ("c", "\n")):
        (path := tmp_path / f"{name}.jsonl").write_text(blank + '{"prompt": ""}\n{"prompt": "ba"}\n')
        asked(path)
        assert asked.rows[WHERE][0] == f"{path}, line {2 + len(blank)}"
        digests.add(asked.rows.digest)
    assert len(digests) == 1


def test_a_long_prompt_keeps_its_frame_and_its_question(pairs, asked):
    start = turn("system", "Answer with a number only.") + "<|im_start|>user\nCrate 1 holds"
    for prompt, rows in (
        (pairs("long-prompt.jsonl", max_length=200)[0][0], pairs.rows),
        (asked("long-prompt.jsonl", max_length=200)[0], asked.rows),
    ):
        assert prompt.startswith(start) and prompt.endswith(
            f"How many pears are in the last crate?{END}\n<|im_start|>assistant\n"
        )
        assert "Crate 6" not in prompt and "1 cut to" in rows.summary() and len(rows["input_ids"][0]) < 210
    for load in (pairs, asked):
        with pytest.raises(UsageError, match="all 1 were dropped because"):
            load("long-prompt.jsonl", max_length=60)


def test_a_long_prompt_first_loses_whole_old_turns(asked, previewed, tmp_path):
    old = [{"role": role, "content": f"{role} {number}"} for number in range(9) for role in ("user", "assistant")]
    prompt = [{"role": "system", "content": "bo"}, *old, ASK]
    kept = asking(("system", "bo"), ("user", "user 8"), ("assistant", "assistant 8"), ("user", "ba"))
    assert asked([{"prompt": prompt}], max_length=110) == [kept]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": "be"}])
    assert f"{kept}[[be{END}]]" in previewed(path, max_length=90, truncate="prompt")


def test_a_long_formatted_prompt_keeps_its_frame_too(asked):
    (prompt,) = asked([{"prompt": asking(("system", "bo"), ("user", "ba" + " da" * 200 + " ko"))}], max_length=100)
    assert re.fullmatch("<s>" + re.escape(asking(("system", "bo"), ("user", "ba@ ko"))).replace("@", "( da)+"), prompt)
