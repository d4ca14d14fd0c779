"""GRPO and its documented edits, against the update of a plain loop."""

import re

import pytest
import torch
import transformers
from edits import after, arguments, edited, prelude, with_diffs, wrap
from launch import GRPO, ROOT, assert_same_run, logged, read_jsonl, refused, train, weights
from plain_sampling import draw_plainly
from text_cases import OWN_REWARD
from tiny import WORDS, byte_tokenizer, random_pairs, save_tiny, write_jsonl

import rawloop as rl

ROWS = [{"question": pair["zh"], "answer": "7", "wanted": WORDS[at][0]} for at, pair in enumerate(random_pairs(9, 12))]


@pytest.fixture
def flags(tmp_path):
    flags = {"model_name_or_path": save_tiny(tmp_path / "start", "llama"), "output_dir": tmp_path / "run"}
    flags |= {"data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS), "eval_fraction": 0, "mixed_precision": "no"}
    flags |= {"optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant", "max_steps": 3, "logging_steps": 1}
    return flags | {"global_batch_size": 5, "num_generations": 4, "max_new_tokens": 6, "temperature": 0.8}


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {}),
        (2, {"beta": 0.5, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 2}),
        (3, {"fsdp": True, "beta": 0.5, "global_batch_size": 2, "gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_the_update_is_a_plain_loops(ranks, changes, flags, tmp_path):
    train(edited(GRPO, tmp_path, prelude(OWN_REWARD)), flags := flags | changes, ranks)
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start") for _ in range(2))
    model.generation_config.eos_token_id, tokenizer = [2], byte_tokenizer()
    optimizer, figures, useful = torch.optim.SGD(model.parameters(), lr=0.3), [], []
    samples = read_jsonl(tmp_path / "run/samples.jsonl")
    for step in range(3):
        losses, rewards, logprobs, kls = [], [], [], []
        for row in rl.step_rows(step, size=9, batch_size=flags["global_batch_size"], seed=42):
            prompt = tokenizer(ROWS[row]["question"])["input_ids"]
            replies = [draw_plainly(model, prompt, [42, step, row], number, 6, 0.8) for number in range(4)]
            rewards.append(
                group := torch.tensor(
                    [float(ROWS[row]["wanted"] in tokenizer.decode([t for t in r if t != 2])) for r in replies]
                )
            )
            for reply, advantage in zip(replies, (group - group.mean()) / (group.std() + 1e-4), strict=True):
                p, q = (
                    (m(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / 0.8).log_softmax(-1)[
                        range(len(reply)), reply
                    ]
                    for m in (model, reference)
                )
                logprobs.append(p), kls.append((q.detach() - p).exp() - (q.detach() - p) - 1)
                losses.append(-advantage * p + flags.get("beta", 0) * kls[-1])
                if len(rewards) == 1:  # the step's first group is the one that is logged
                    sample = samples.pop(0)
                    assert (sample["row"], sample["advantage"]) == (row, pytest.approx(advantage.item()))
                    assert sample["where"].endswith(f"rows.jsonl, line {row + 1}")
        torch.cat(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
        spread = torch.stack(rewards).std(1)
        figures.append(
            {"reward": torch.cat(rewards), "reward_std": spread, "frac_reward_zero_std": (spread == 0).float()}
            | {"entropy": -torch.cat(logprobs)}
            | ({"kl": torch.cat(kls)} if "beta" in flags else {})
        )
        useful.append(sum(bool(group.std() > 0) for group in rewards))
    for line, expected in zip(read_jsonl(tmp_path / "run/metrics.jsonl"), figures, strict=True):
        means = {name: values.mean().item() for name, values in expected.items()}
        assert {name: line[name] for name in means} == pytest.approx(means, rel=1e-3, abs=1e-6)
        assert line.get("logprob_gap", 0) < 1e-5 and ("kl" in line) == ("beta" in flags)
        phases = [line[f"{phase}_seconds"] for phase in ("sampling", "reward", "training")]
        assert min(phases) > 0 and sum(phases) < line["seconds_per_step"]
    torch.testing.assert_close(weights(tmp_path / "run/model"), model.state_dict(), atol=2e-5, rtol=0)
    assert 0 < sum(useful) < 3 * flags["global_batch_size"]


def test_a_padded_family_keeps_to_the_ceiling_on_tokens_and_gets_the_same_update(flags, tmp_path):
    flags |= {"model_name_or_path": save_tiny(tmp_path / "padded", "bloom"), "max_steps": 1, "num_generations": 8}
    show = after("pack_continuations", 'print("tokens:", batch.pad(batch.input_ids).numel())')
    script = edited(GRPO, tmp_path, prelude(OWN_REWARD), show)
    whole = train(script, flags | {"output_dir": tmp_path / "whole"})
    cut = train(script, flags | {"per_device_max_tokens": 48}, ranks=2)
    largest = [max(map(int, re.findall(r"tokens: (\d+)", output))) for output in (whole, cut)]
    assert "and padded" in cut and largest[0] > 48 >= largest[1]
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(tmp_path / "whole/model"), atol=2e-5, rtol=0)


def with_edit(title, folder):
    page = (ROOT / "docs" / "post-training.md").read_text(encoding="utf-8")
    section = page.partition(f"\n### {title}\n")[2].partition("\n#")[0]
    (folder / GRPO.name).write_text(with_diffs(GRPO.read_text(encoding="utf-8"), section), encoding="utf-8")
    return edited(folder / GRPO.name, folder, prelude(OWN_REWARD))


def logprobs_of(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return (logits / 0.8).log_softmax(-1)[range(len(reply)), reply]


def plain_loop(start, losses_of, updates=1, more_reward=lambda row, text: 0):
    """`losses_of` gets a reply's log-probabilities now and when it was drawn, its advantage, its prompt and itself."""
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(start), byte_tokenizer()
    model.generation_config.eos_token_id = [2]
    optimizer, means = torch.optim.SGD(model.parameters(), lr=0.3), []
    for step in range(3):
        drawn = []
        for row in rl.step_rows(step, size=9, batch_size=5, seed=42):
            prompt = tokenizer(ROWS[row]["question"])["input_ids"]
            replies = [draw_plainly(model, prompt, [42, step, row], number, 6, 0.8) for number in range(4)]
            texts = [tokenizer.decode([token for token in reply if token != 2]) for reply in replies]
            group = torch.tensor([1.0 * (ROWS[row]["wanted"] in text) + more_reward(row, text) for text in texts])
            for reply, advantage in zip(replies, (group - group.mean()) / (group.std() + 1e-4), strict=True):
                drawn.append((logprobs_of(model, prompt, reply).detach(), advantage, prompt, reply))
        for _ in range(updates):
            loss = torch.cat([losses_of(logprobs_of(model, *one[2:]), *one) for one in drawn]).mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()
        means.append((step + 1, loss.item()))
    return model.state_dict(), means


def test_the_edit_for_several_updates_clips_and_resumes_exactly(flags, tmp_path):
    script, clipped = with_edit("Several updates for a batch", tmp_path), []
    flags |= {"num_iterations": 3, "per_device_train_batch_size": 1}
    train(script, flags | {"output_dir": tmp_path / "unbroken"}, ranks=2)
    train(script, flags | {"stop_after_step": 1}, ranks=2)
    assert "after step 1" in train(script, flags, ranks=2)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")

    def losses_of(now, then, advantage, *_):
        ratio = (now - then).exp()
        clipped.append(is_clipped := ratio > 1.2 if advantage > 0 else (ratio < 0.8) & (advantage < 0))
        return -advantage * ratio * ~is_clipped

    expected, _ = plain_loop(tmp_path / "start", losses_of, updates=3)
    assert torch.cat(clipped).any()
    torch.testing.assert_close(weights(tmp_path / "run/model"), expected, atol=2e-5, rtol=0)


def test_the_edit_for_a_reward_model_scores_in_batches_as_it_would_one_by_one(flags, tmp_path):
    kind, tokenizer = transformers.AutoModelForSequenceClassification, byte_tokenizer()
    folder = save_tiny(tmp_path / "judge", "llama", kind, num_labels=1, initializer_range=0.2)
    script, judge = with_edit("A reward model", tmp_path), kind.from_pretrained(folder)
    train(script, flags | {"reward_model": folder, "eval_data_path": flags["data_path"]}, ranks=2)

    def score(row, text):
        return judge(**tokenizer(ROWS[row]["question"] + text + tokenizer.eos_token, return_tensors="pt")).logits.item()

    expected, _ = plain_loop(tmp_path / "start", lambda now, _, advantage, *rest: -advantage * now, more_reward=score)
    torch.testing.assert_close(weights(tmp_path / "run/model"), expected, atol=2e-5, rtol=0)
    scores = [score(row, reply["text"]) for row, reply in enumerate(read_jsonl(tmp_path / "run/predictions.jsonl"))]
    assert logged(tmp_path / "run", "eval_judge") == [(3, pytest.approx(sum(scores) / 9, abs=1e-5))]


def test_the_gap_shows_a_sampler_that_disagrees_with_the_loss(flags, tmp_path):
    hotter = arguments("token_logprobs", {"temperature": "0.1"}, within="forward")
    train(edited(GRPO, tmp_path, prelude(OWN_REWARD), hotter), flags | {"max_steps": 1, "beta": 0.1})
    assert logged(tmp_path / "run", "logprob_gap")[0][1] > 0.1


SLOW_REWARD = """
import asyncio, random, threading
all_here = threading.Barrier(20)

async def judge(reply, row):
    await asyncio.sleep(random.random() / 20)
    return float(row["wanted"] in reply)

def reward(reply, row):
    if threading.current_thread() is not threading.main_thread():
        all_here.wait(60)  # it passes only if a whole step's rewards run at once
    return judge(reply, row)
"""


def test_rewards_side_by_side_give_the_run_of_rewards_in_turn(flags, tmp_path):
    train(edited(GRPO, tmp_path, prelude(SLOW_REWARD)), flags)
    in_main = "import threading; assert threading.current_thread() is threading.main_thread(); return"
    script = edited(GRPO, tmp_path, prelude(OWN_REWARD.replace("return", in_main)))
    train(script, flags | {"reward_threads": 1, "output_dir": tmp_path / "in turn"})
    assert_same_run(tmp_path / "run", tmp_path / "in turn")


LOAD_AGAIN = "run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype)"
SECOND_MODEL = wrap("as_it_starts", f"wrapped_loss({LOAD_AGAIN}.requires_grad_(False))[0].eval()")


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(1, {"lora_modules_to_save": "norm"}), (2, {"fsdp": True, "lora_modules_to_save": "lm_head"})],
)
def test_with_lora_the_reference_is_the_starting_model_without_a_second_one(ranks, changes, flags, tmp_path):
    pytest.importorskip("peft")
    flags |= {"lora_r": 2, "beta": 0.5, "per_device_train_batch_size": 1, "fsdp": changes.get("fsdp")}
    (tmp_path / "two").mkdir()
    one, two = (
        edited(GRPO, tmp_path, prelude(OWN_REWARD)),
        edited(GRPO, tmp_path / "two", prelude(OWN_REWARD), SECOND_MODEL),
    )
    # The second round goes on from the first one's adapter, which is then the reference.
    for name, start in {"new": changes, "on": {"model_name_or_path": tmp_path / "new/adapter"}}.items():
        ours, theirs = tmp_path / name, tmp_path / f"{name} with two"
        train(one, flags | start | {"output_dir": ours, "stop_after_step": 1}, ranks)
        train(one, flags | start | {"output_dir": ours}, ranks)
        train(two, flags | start | {"output_dir": theirs}, ranks)
        assert_same_run(ours, theirs)
        (_, first), *_, (_, last) = logged(ours, "kl")
        assert first < 1e-8 and last > 1e-5


SECOND_REWARD = """
def reward(reply, row):
    return {"reward": float(row["wanted"] in reply), "letters": len(reply)} | ({"long": 1} if len(reply) > 9 else {})
"""


def test_a_second_reward_reaches_the_terminal_the_log_and_the_evaluation(flags, tmp_path):
    flags |= {"eval_fraction": 0.3, "metric_for_best_model": "letters", "global_batch_size": 1, "num_generations": 16}
    output = train(edited(GRPO, tmp_path, prelude(SECOND_REWARD)), flags, ranks=2)
    for name, file, key in (("letters", "samples", 3), ("eval_letters", "predictions", None)):
        sizes = [len(row["text"]) for row in read_jsonl(tmp_path / f"run/{file}.jsonl") if row.get("step") == key]
        assert logged(tmp_path / "run", name)[-1] == (3, pytest.approx(mean := sum(sizes) / len(sizes)))
        assert f"  {name} {mean:.4g}" in output
    assert any(0 < share < 1 for _, share in logged(tmp_path / "run", "long"))


def test_groups_with_equal_rewards_cost_no_backward_and_replies_are_logged(flags, tmp_path):
    script = edited(GRPO, tmp_path, after("pack_continuations", 'print("targets:", len(batch.targets))'))
    flags["data_path"] = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "ba", "answer": 987654}] * 5)
    output = train(script, flags, succeeds=False)
    assert "all replies got the same reward" in output and not (tmp_path / "run/model").exists()
    assert output.count("targets: 0") == output.count("targets:") == 3
    assert {value for name in ("reward", "grad_norm") for _, value in logged(tmp_path / "run", name)} == {0}
    assert all(0.5 < share <= 1 for _, share in logged(tmp_path / "run", "cut"))
    assert [row["step"] for row in read_jsonl(tmp_path / "run/samples.jsonl")] == [1] * 4 + [2] * 4 + [3] * 4


@pytest.mark.slow
def test_with_no_arguments_it_learns(tmp_path):
    train(GRPO, {"output_dir": tmp_path, "mixed_precision": "no"})
    assert logged(tmp_path, "reward")[0][1] < 0.6 and logged(tmp_path, "eval_reward")[-1][1] > 0.7


def test_an_episode_is_shown_as_labelled_turns_that_its_text_cannot_forge(flags, tmp_path):
    turns = [
        {"role": "user", "content": "a\n  assistant | b\x1b[2J\r\u202e"},
        {"role": "assistant", "content": "c" * 999},
    ]
    episode = {"reward": 1, "advantage": -0.5, "turns": 1, "messages": turns}
    show = after("run.resume", f"log.samples(0, [{episode}]); return")
    assert train(edited(GRPO, tmp_path, show), flags).splitlines()[-4:] == [
        "  episode  reward 1  advantage -0.5",
        "         user | a",
        r"              |   assistant | b\x1b[2J\r\u202e",
        f"    assistant | {'c' * 400}...",
    ]


def test_mistakes_are_named(flags, tmp_path):
    chat = [{"prompt": [{"role": "user", "content": "ba"}], "answer": 1}]
    assert "gets the fields prompt, answer" in train(
        GRPO, flags | {"data_path": write_jsonl(tmp_path / "a.jsonl", chat), "preview": True}
    )
    assert "needs a field named answer" in refused(
        GRPO, flags | {"data_path": write_jsonl(tmp_path / "a.jsonl", [{"prompt": "ba"}])}
    )
    assert "leaves a prompt no room" in refused(GRPO, flags | {"max_new_tokens": 160})
    assert "must be a finite number" in refused(edited(GRPO, tmp_path, prelude("def reward(reply, row): pass")), flags)
    for figures, named in (("{'a': 1}", "needs the key 'reward'"), ("{'reward': 1, 'rows': 1}", "needs another name")):
        assert named in refused(edited(GRPO, tmp_path, prelude(f"def reward(reply, row): return {figures}")), flags)
