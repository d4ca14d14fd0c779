import ast
import re

import pytest
import torch
import transformers
from edits import arguments, edited, wrap
from launch import MINIMAL_LM, check, refused, train, weights
from text_cases import ROWS, causal_terms, mean_loss
from tiny import save_tiny, write_jsonl

from rawloop import step_rows


@pytest.fixture
def flags(tmp_path):
    flags = {"model_name_or_path": save_tiny(tmp_path / "start", "llama"), "output_dir": tmp_path / "run"}
    flags |= {"data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS), "mixed_precision": "no", "learning_rate": 1e-3}
    return flags | {"global_batch_size": 5, "per_device_train_batch_size": 2, "max_steps": 4, "save_steps": 2}


def printed(output):
    return [[*map(float, found)] for found in re.findall(r"step \d+/\d+  loss (\S+)  grad_norm (\S+)", output)]


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_equals_a_plain_loop_on_any_number_of_ranks(ranks, flags):
    output = train(MINIMAL_LM, flags | {"disable_dropout": True}, ranks)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags["model_name_or_path"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags["model_name_or_path"])
    groups = [{"params": [weight], "weight_decay": 0.01 * (weight.ndim > 1)} for weight in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule, expected = transformers.get_linear_schedule_with_warmup(optimizer, 0, 4), []
    for step in range(4):
        rows = [ROWS[row] for row in step_rows(step, size=len(ROWS), batch_size=5, seed=42)]
        (loss := mean_loss(causal_terms, model, tokenizer, None, rows)).backward()
        expected.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    torch.testing.assert_close(printed(output), expected, rtol=3e-5, atol=0)
    torch.testing.assert_close(weights(flags["output_dir"] / "model"), model.state_dict(), atol=5e-5, rtol=0)


def test_another_loss_or_setting_does_not_pass_for_its_run(flags, tmp_path):
    train(MINIMAL_LM, flags)
    script = edited(MINIMAL_LM, tmp_path, arguments("cross_entropy", {"label_smoothing": "0.1"}, within="Loss"))
    assert "--resume_edited" in refused(script, flags)
    assert "learning_rate: was 0.001, now 0.01" in refused(MINIMAL_LM, flags | {"learning_rate": 0.01})


def test_check_catches_a_wrong_copy(flags, tmp_path):
    passed, output = check(edited(MINIMAL_LM, tmp_path, wrap("backward", "loss.backward()")), flags, only=["ranks"])
    assert not passed and "grad_norm differs by 0.5" in output


def test_it_stays_one_page_that_needs_no_planner():
    text = MINIMAL_LM.read_text(encoding="utf-8")
    (settings,) = [node for node in ast.parse(text).body if getattr(node, "name", "") == "Args"]
    assert len(text.splitlines()) <= 115 and not settings.bases and not re.search(r"plan_run|\bLog\b", text)


@pytest.mark.slow
def test_with_no_arguments_it_learns_the_sample(tmp_path):
    losses = [loss for loss, _ in printed(train(MINIMAL_LM, {}, cwd=tmp_path))]
    assert losses[0] > 5 and max(losses[-10:]) < 1 and list(tmp_path.glob("runs/minimal_lm-*/model/model.safetensors"))
