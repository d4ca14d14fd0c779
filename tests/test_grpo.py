"""GRPO: samples that come from the policy whatever the layout, and the update of a plain loop."""

import numpy as np
import pytest
import torch
import transformers
from edits import after, edited, prelude
from launch import GRPO, assert_passes_check, logged, read_jsonl, refused, train, weights
from tiny import WORDS, byte_tokenizer, random_pairs, save_tiny, tiny_config, write_jsonl

import rawloop as rl
from rawloop.text import sample_groups, use_row_attention

ROWS = [{"question": pair["zh"], "answer": "7", "wanted": WORDS[at][0]} for at, pair in enumerate(random_pairs(9, 12))]
OWN_REWARD = prelude('def reward(reply, row): return float(row["wanted"] in reply)')


def draw_plainly(model, prompt, seed, number, length, temperature):
    """One reply, with no cache and no batch."""
    tokens = list(prompt)
    for uniform in np.random.RandomState([*seed, number]).random_sample(length):
        chances = (model(torch.tensor([tokens])).logits[0, -1].double() / temperature).softmax(-1)
        tokens.append(int((chances.cumsum(0) <= uniform).sum()))
        if tokens[-1] in model.generation_config.eos_token_id:
            break
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 3}),
        ("gemma2", {}),
        ("bloom", {}),
    ],
)
@torch.no_grad()
def test_replies_are_those_drawn_one_at_a_time_and_finished_ones_stop_costing(family, options):
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(family, 20, **options), attn_implementation="eager"
    )
    model.generation_config.update(eos_token_id=[2, 3], top_k=1, repetition_penalty=9.0, do_sample=True)
    prompts, seeds, seen = [[5, 6, 7, 8, 9], [4], [9, 9]], [[1, 0], [1, 1], [1, 2]], []
    expected = [
        [draw_plainly(model.eval(), p, s, n, 12, 1.5) for n in range(4)] for p, s in zip(prompts, seeds, strict=True)
    ]
    use_row_attention(model)
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: seen.append(inputs[0].numel()))
    assert sample_groups(model, prompts, seeds, count=4, max_new_tokens=12, temperature=1.5) == expected
    lengths = [len(reply) for group in expected for reply in group]
    assert seen[0] <= 3 * 5 and sum(seen[1:]) == sum(lengths) - 12 and min(lengths) < max(lengths)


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
    train(edited(GRPO, tmp_path, OWN_REWARD), flags := flags | changes, ranks)
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start") for _ in range(2))
    model.generation_config.eos_token_id, tokenizer = [2], byte_tokenizer()
    optimizer, means, useful = torch.optim.SGD(model.parameters(), lr=0.3), [], []
    for step in range(3):
        losses, rewards = [], []
        for row in rl.step_rows(step, size=9, batch_size=flags["global_batch_size"], seed=42):
            prompt = tokenizer(ROWS[row]["question"])["input_ids"]
            replies = [draw_plainly(model, prompt, [42, step, row], number, 6, 0.8) for number in range(4)]
            rewards.append(
                group := torch.tensor(
                    [float(ROWS[row]["wanted"] in tokenizer.decode(r, skip_special_tokens=True)) for r in replies]
                )
            )
            for reply, advantage in zip(replies, (group - group.mean()) / (group.std() + 1e-4), strict=True):
                p, q = (
                    (m(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / 0.8).log_softmax(-1)[
                        range(len(reply)), reply
                    ]
                    for m in (model, reference)
                )
                losses.append(-advantage * p + flags.get("beta", 0) * ((q.detach() - p).exp() - (q.detach() - p) - 1))
        torch.cat(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
        means.append((step + 1, torch.cat(rewards).mean().item()))
        useful.append(sum(bool(group.std() > 0) for group in rewards))
    torch.testing.assert_close(logged(tmp_path / "run", "reward"), means)
    torch.testing.assert_close(weights(tmp_path / "run/model"), model.state_dict(), atol=2e-5, rtol=0)
    assert 0 < sum(useful) < 3 * flags["global_batch_size"]


def test_groups_with_equal_rewards_cost_no_backward_and_replies_are_logged(flags, tmp_path):
    script = edited(GRPO, tmp_path, after("pack_continuations", 'print("targets:", len(batch.targets))'))
    flags["data_path"] = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "ba", "answer": 987654}] * 5)
    output = train(script, flags, succeeds=False)
    assert "all replies got the same reward" in output and not (tmp_path / "run/model").exists()
    assert output.count("targets: 0") == output.count("targets:") == 3
    assert {value for name in ("reward", "grad_norm") for _, value in logged(tmp_path / "run", name)} == {0}
    assert all(0.5 < share <= 1 for _, share in logged(tmp_path / "run", "cut"))
    assert [row["step"] for row in read_jsonl(tmp_path / "run/samples.jsonl")] == [1] * 4 + [2] * 4 + [3] * 4


def test_every_guarantee_holds_with_lora_and_fsdp(flags, tmp_path):
    pytest.importorskip("peft")
    flags |= {"lora_r": 2, "fsdp": True, "optim": "adamw", "learning_rate": 1e-2, "per_device_train_batch_size": 7}
    assert_passes_check(edited(GRPO, tmp_path, OWN_REWARD), flags)


@pytest.mark.slow
def test_with_no_arguments_it_learns(tmp_path):
    train(GRPO, {"output_dir": tmp_path, "mixed_precision": "no"})
    assert logged(tmp_path, "reward")[0][1] < 0.4 and logged(tmp_path, "eval_reward")[-1][1] > 0.7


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
