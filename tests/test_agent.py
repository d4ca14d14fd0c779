"""grpo_agent.py as a whole: the update of a plain loop, and the guarantees."""

import json
import random
import re

import pytest
import torch
import transformers
from chat_cases import TRL
from edits import after, arguments, before, edited, prelude, with_diffs
from launch import AGENT, ROOT, logged, read_jsonl, refused, train, weights
from parrot import save_parrot, template_named
from plain_sampling import draw_plainly
from text_cases import ENVIRONMENT
from tiny import WORDS, byte_tokenizer, random_pairs, save_tiny, write_jsonl

import rawloop as rl

PAGE = (ROOT / "docs" / "agents.md").read_text(encoding="utf-8")
TOOLS, _, OWN_READER = PAGE.partition("### A reader of your own")
ROWS = [{"question": pair["zh"], "wanted": WORDS[at][0]} for at, pair in enumerate(random_pairs(9, 8))]


@pytest.fixture
def script(tmp_path):
    return edited(AGENT, tmp_path, prelude(ENVIRONMENT))


@pytest.fixture
def flags(tmp_path):
    flags = {"model_name_or_path": save_tiny(tmp_path / "start", "llama"), "output_dir": tmp_path / "run"}
    flags |= {"data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS), "eval_fraction": 0, "mixed_precision": "no"}
    flags |= {"optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant", "max_steps": 2, "logging_steps": 1}
    return flags | {"global_batch_size": 3, "num_generations": 4, "max_new_tokens": 5, "max_turns": 3}


def play_plainly(model, tokenizer, step, row, number):
    """Return the reward, whether the episode was cut, and each reply with its context in the plain template."""
    environment, messages, turns = {}, [], []
    exec(ENVIRONMENT, environment)
    fields = ROWS[row] | {"rng": random.Random(f"[42, {step}, {row}, {number}]")}
    context = tokenizer.encode(f"User:\n{fields['question']}\nAssistant:\n", add_special_tokens=False)
    for turn in range(3):
        turns.append((context, reply := draw_plainly(model, context, [42, step, row], number, 5, 1.0, turn)))
        said = reply[:-1] if reply[-1] == 2 else reply
        messages.append({"role": "assistant", "content": tokenizer.decode(said)})
        if (answer := environment["respond"](messages, fields)) is None:
            break
        context = context + said + tokenizer.encode(f"</s>\nUser:\n{answer}\nAssistant:\n", add_special_tokens=False)
    return environment["reward"](messages, fields), answer is not None, turns


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {}),
        (2, {"beta": 0.5, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}),
        (2, {"fsdp": True, "global_batch_size": 1}),
    ],
    ids=str,
)
def test_the_update_is_a_plain_loops(ranks, changes, script, flags, tmp_path):
    train(script, flags := flags | changes, ranks)
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start") for _ in range(2))
    model.generation_config.eos_token_id, tokenizer = [2], byte_tokenizer()
    optimizer, figures = torch.optim.SGD(model.parameters(), lr=0.3), []
    for step in range(2):
        losses, played = [], []
        for row in rl.step_rows(step, size=9, batch_size=flags["global_batch_size"], seed=42):
            group = [play_plainly(model, tokenizer, step, row, number) for number in range(4)]
            played += [(reward, is_cut, len(turns)) for reward, is_cut, turns in group]
            rewards = torch.tensor([float(reward) for reward, _, _ in group])
            for (_, _, turns), advantage in zip(
                group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
            ):
                for context, reply in turns:
                    logits = (
                        m(torch.tensor([context + reply])).logits[0, len(context) - 1 : -1] for m in (model, reference)
                    )
                    p, q = (some.log_softmax(-1)[range(len(reply)), reply] for some in logits)
                    losses.append(
                        -advantage * p + flags.get("beta", 0) * ((q.detach() - p).exp() - (q.detach() - p) - 1)
                    )
        torch.cat(losses).mean().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0 or step
        optimizer.step(), optimizer.zero_grad()
        figures.append(torch.tensor(played, dtype=torch.float32).mean(0).tolist())
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    torch.testing.assert_close([[line[name] for name in ("reward", "cut", "turns")] for line in lines], figures)
    torch.testing.assert_close(weights(tmp_path / "run/model"), model.state_dict(), atol=2e-5, rtol=0)
    samples = read_jsonl(tmp_path / "run/samples.jsonl")
    assert len(samples) == 8 and all(len(one["messages"]) == 2 * one["turns"] for one in samples)
    assert len({one["turns"] for one in samples}) > 1


def test_a_padded_family_keeps_to_the_ceiling_on_tokens_and_gets_the_same_update(flags, tmp_path):
    flags |= {"model_name_or_path": save_tiny(tmp_path / "padded", "bloom"), "max_steps": 1}
    show = before("sync_gradients", 'print("tokens:", batch.pad(batch.input_ids).numel())')
    script = edited(AGENT, tmp_path, prelude(ENVIRONMENT), show)
    whole = train(script, flags | {"output_dir": tmp_path / "whole"})
    cut = train(script, flags | {"per_device_max_tokens": 120})
    largest = [max(map(int, re.findall(r"tokens: (\d+)", output))) for output in (whole, cut)]
    assert "and padded" in cut and largest[0] > 120 >= largest[1]
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(tmp_path / "whole/model"), atol=2e-5, rtol=0)


def test_datasets_are_mixed_and_each_is_evaluated(script, flags, tmp_path):
    datasets = json.dumps({name: {"data_path": str(flags["data_path"])} for name in "ab"})
    train(script, flags | {"data_path": None, "datasets": datasets, "eval_fraction": 0.2})
    each = [logged(tmp_path / "run", f"eval_{name}reward")[0][1] for name in ("a/", "b/", "")]
    assert each[0] + each[1] == pytest.approx(2 * each[2])


FAILS = """
import os
def respond(messages, row):
    return 1 / 0 if "ARMED" in os.environ and os.environ["RANK"] == "0" and len(messages) > 2 else "be"
"""


def test_an_environment_that_fails_on_one_rank_saves_the_last_step(flags, tmp_path):
    arm = after("seed_step", "if step == 1: os.environ['ARMED'] = '1'")
    script = edited(AGENT, tmp_path, prelude(ENVIRONMENT + FAILS), arm)
    output = train(script, flags | {"fsdp": True}, ranks=2, succeeds=False)
    assert re.search(r"rows.jsonl, line \d: the respond function failed on the reply", output)
    assert "ZeroDivisionError" in output and (tmp_path / "run/checkpoint-1").is_dir()


SAYS = """
said = ['<tool_call>{"name": "calculate", "arguments": {"a": 6, "operation": "*", "b": 7}}</tool_call>', "It is 42."]
script = iter([token for text in said for token in tokenizer.encode(text + "</s>", add_special_tokens=False)])
model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.index_fill(-1, torch.tensor(next(script)), 1e4))
"""


@pytest.mark.skipif(not TRL, reason="needs trl's templates")
def test_the_documented_calculator_is_called(flags, tmp_path):
    (tmp_path / AGENT.name).write_text(with_diffs(AGENT.read_text(encoding="utf-8"), TOOLS), encoding="utf-8")
    script = edited(tmp_path / AGENT.name, tmp_path, after("watch_signals", SAYS))
    template = tmp_path / "qwen.jinja"
    template.write_text((TRL / "qwen2_5.jinja").read_text(encoding="utf-8").replace("<|im_end|>", "</s>"), "utf-8")
    flags = {
        "model_name_or_path": save_tiny(tmp_path / "long", "llama", max_position_embeddings=2000),
        "do_train": False,
    }
    flags |= {"eval_data_path": write_jsonl(tmp_path / "sum.jsonl", [{"question": "6 times 7?", "answer": 42}])}
    flags |= {"output_dir": tmp_path / "run", "max_length": 2000, "mixed_precision": "no"}
    assert "cannot show tools" in refused(script, flags)
    assert "eval_reward 1 " in train(script, flags | {"chat_template": template})
    (episode,) = read_jsonl(tmp_path / "run/predictions.jsonl")
    assert episode["messages"][2] == {"role": "tool", "name": "calculate", "content": "42"}
    assert "One of + - * /" in episode["prompt"] and (episode["tool_calls"], episode["tool_errors"]) == (1, 0)


def evaluation_of(model, tmp_path, row):
    flags = {"model_name_or_path": model, "eval_data_path": write_jsonl(tmp_path / "one.jsonl", [row]), "max_turns": 2}
    return flags | {"do_train": False, "output_dir": tmp_path / "run", "max_length": 2000, "mixed_precision": "no"}


@pytest.mark.parametrize(
    ("name", "pieces", "special"),
    [
        (
            "qwen3_5_think",
            [
                "Hm.</think>",
                "<tool_call><function=calculate><parameter=a>6</parameter><parameter=operation>*</parameter>"
                "<parameter=b>7.5</parameter></function></tool_call>",
            ],
            ["<|im_end|>"],
        ),
        (
            "gemma4",
            ['<|tool_call>call:calculate{a:6,b:7.5,operation:<|"|>*<|"|>}<tool_call|>'],
            ["<|tool_response>", "<turn|>"],
        ),
        (
            "gptoss",
            [' to=functions.calculate<|channel|>commentary json<|message|>{"a": 6, "operation": "*", "b": 7.5}'],
            ["<|call|>", "<|return|>", "<|end|>"],
        ),
    ],
)
def test_the_most_tuned_models_see_a_tool_and_stop_at_their_call(name, pieces, special, tmp_path):
    model = save_parrot(tmp_path / "model", pieces, template_named(name), special=special)
    flags = evaluation_of(model, tmp_path, {"question": "6 times 7.5?", "answer": 45})
    (script := tmp_path / AGENT.name).write_text(with_diffs(AGENT.read_text(encoding="utf-8"), TOOLS), encoding="utf-8")
    assert "Calculate with two numbers." in train(script, flags | {"preview": True})
    train(script, flags)
    (episode,) = read_jsonl(tmp_path / "run/predictions.jsonl")
    assert episode["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 6, "operation": "*", "b": 7.5}
    assert episode["messages"][2]["content"] == "45" and episode["cut_replies"] == 0


def test_gemma_4s_second_turn_does_not_see_its_first_thought(tmp_path):
    pieces = ["<|channel>", "thought\nA first try gives 12.", "<channel|>", "It is 15."]
    model = save_parrot(tmp_path / "model", pieces, template_named("gemma4"), special=["<turn|>", "<|tool_response>"])
    show = '[print(repr(tokenizer.decode(episode["tokens"][-1][0]))) or episode for episode in {}]'
    script = edited(AGENT, tmp_path, arguments("score", {0: show}, within="evaluate"))
    output = train(script, evaluation_of(model, tmp_path, {"question": "Half a dozen?", "answer": "6"}))
    (episode,) = read_jsonl(tmp_path / "run/predictions.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    context = tokenizer.apply_chat_template(episode["messages"][:3], tokenize=False, add_generation_prompt=True)
    assert "first try" not in context and repr(context + "".join(pieces) + "<turn|>") in output


def test_the_documented_reader_reads_mistrals_calls_under_another_models_template(tmp_path):
    call = '[TOOL_CALLS]calculate[ARGS]{"a": 6, "operation": "*", "b": 7}'
    model = save_parrot(tmp_path / "model", [call], None, special=["</s>"])
    other = save_parrot(tmp_path / "other", ["No."], template_named("mistral_medium_3_5"))
    flags = evaluation_of(model, tmp_path, {"system": "Be brief.", "question": "6 times 7?", "answer": 42}) | {
        "chat_template": other
    }
    (script := tmp_path / AGENT.name).write_text(with_diffs(AGENT.read_text(encoding="utf-8"), TOOLS), encoding="utf-8")
    assert "give read_calls" in refused(script, flags)
    assert "has no chat template" in refused(script, flags | {"chat_template": model})
    script.write_text(with_diffs(script.read_text(encoding="utf-8"), OWN_READER), encoding="utf-8")
    train(script, flags)
    (episode,) = read_jsonl(tmp_path / "run/predictions.jsonl")
    assert episode["messages"][3] == {"role": "tool", "name": "calculate", "content": "42"}


def test_mistakes_are_named(script, flags, tmp_path):
    assert "has no tools" in refused(script, flags | {"tool_timeout": 5})
    rows = write_jsonl(tmp_path / "tools.jsonl", [ROWS[0] | {"tools": [{"name": "search"}]}])
    assert "nothing here could run" in refused(script, flags | {"data_path": rows})
    assert "needs a field named answer" in refused(AGENT, flags)
    script = edited(AGENT, tmp_path, prelude(ENVIRONMENT + "def respond(messages, row): return 7"))
    assert "the respond function returned" in refused(script, flags)


@pytest.mark.slow
def test_with_no_arguments_it_learns_to_listen(tmp_path):
    train(AGENT, {"output_dir": tmp_path, "mixed_precision": "no"})
    assert logged(tmp_path, "reward")[0][1] < 0.4 and logged(tmp_path, "eval_reward")[-1][1] > 0.7
