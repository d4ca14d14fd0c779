"""The XLA recipe, on the real torch_xla's CPU backend, against the eager recipes."""

import json
import sys

import pytest
import torch
from edits import arguments, before, edited, prelude, wrap
from launch import XLA, assert_passes_check, assert_same_run, logged, read_jsonl, refused, run, train, weights
from preset_cases import PRESETS
from safetensors.torch import load_file
from text_cases import CASES, ROWS, prepare_case
from tiny import write_jsonl

REPORT = before(
    "restore_best",
    """
spec = torch_xla._XLAC._get_xla_sharding_spec
for name, weight in net.named_parameters():
    for tensor in (weight, weight.grad, *optimizer.state[weight].values()):
        if tensor is not None and tensor.ndim == 2:
            shards = torch_xla._XLAC._get_local_shards([tensor])[0] if "devices" in spec(tensor) else [(tensor,)]
            print("holds", len(shards), len(shards[0][0]), len(tensor))
print("batch", spec(batch["input_ids"]))
""",
)


@pytest.fixture
def on_xla(monkeypatch):
    def call(flags, devices=1, script=XLA, **options):
        monkeypatch.setenv("CPU_NUM_DEVICES", str(devices))
        return train(script, flags, **options)

    return call


@pytest.fixture
def case(translate_flags, tmp_path):
    def prepare(name):
        script, flags, auto_class, _ = prepare_case(name, translate_flags, tmp_path)
        return script, flags | {"objective": name, "max_steps": 4}, auto_class

    return prepare


def assert_close_runs(first, second, atol=1e-5):
    for path in (second / "model").glob("*.safetensors"):
        torch.testing.assert_close(load_file(first / "model" / path.name), load_file(path), atol=atol, rtol=1e-4)
    for name in ("loss", "grad_norm", "eval_loss", "learning_rate", "targets"):
        torch.testing.assert_close(logged(first, name), logged(second, name), rtol=2e-4, atol=0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("devices", "fsdp"), [(1, False), (1, True), (4, False), (4, True)])
def test_weights_metrics_and_predictions_equal_the_eager_recipes(name, devices, fsdp, case, on_xla, tmp_path):
    script, flags, _ = case(name)
    # With so large an epsilon, Adam does not blow rounding noise up into whole steps.
    flags |= {"disable_dropout": True, "adam_epsilon": 1e-3, "weight_decay": 0.1, "max_steps": 3, "warmup_steps": 1}
    flags |= {"eval_data_path": write_jsonl(tmp_path / "valid.jsonl", ROWS[:7]), "per_device_train_batch_size": 1}
    train(script, flags | {"output_dir": tmp_path / "eager"})
    on_xla(flags | {"fsdp": fsdp, "length_buckets": "48,96", "per_device_eval_batch_size": 3}, devices)
    assert_close_runs(tmp_path / "run", tmp_path / "eager")
    ours, theirs = (read_jsonl(tmp_path / folder / "predictions.jsonl") for folder in ("run", "eager"))
    for row, expected in zip(ours, theirs, strict=True):
        assert row == {key: pytest.approx(v, rel=1e-3) if isinstance(v, float) else v for key, v in expected.items()}


@pytest.mark.parametrize("fsdp", [False, True])
def test_fsdp_really_shards_and_the_export_is_whole_and_tied(fsdp, case, on_xla, tmp_path):
    _, flags, _ = case("director")
    output = on_xla(flags | {"fsdp": fsdp, "length_buckets": 48}, 4, edited(XLA, tmp_path, REPORT))
    held = [[*map(int, line.split()[1:])] for line in output.splitlines() if line.startswith("holds")]
    assert len(held) > 40 and "batch {devices=[4,1]" in output
    assert all([shards, rows] == ([4, -(-whole // 4)] if fsdp else [1, whole]) for shards, rows, whole in held)
    load = (
        "import sys; sys.modules['torch_xla'] = None; from transformers import AutoModelForCausalLM as Auto;"
        "model, report = Auto.from_pretrained(sys.argv[1], output_loading_info=True);"
        "assert not any(report.values()) and model.lm_head.weight is model.get_input_embeddings().weight"
    )
    run([sys.executable, "-c", load, tmp_path / "run/model"])


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_compiled_or_read_once_each_bucket_has_been_seen(name, case, on_xla, tmp_path):
    _, flags, _ = case(name)
    spy = """
names = [name for name in xla_metrics.counter_names() if name.startswith("aten::")]
reads = (xla_metrics.metric_data("TransferFromDeviceTime") or [0])[0]
widths = [batch["input_ids"].shape[1] for _, batch in micro_batches]
print("seen", json.dumps([widths, reads, names, xla_metrics.metric_data("CompileTime")[0]]))
"""
    script = edited(XLA, tmp_path, before("any_rank", spy), prelude("import json"))
    flags |= {"max_steps": 14, "logging_steps": 14, "warmup_steps": 3, "per_device_train_batch_size": 1, "fsdp": True}
    output = on_xla(flags, 2, script)
    steps = [json.loads(line[5:]) for line in output.splitlines() if line.startswith("seen")]
    seen, programs = set(), steps[0][3] - len(set(steps[0][0]))
    for buckets, reads, on_host, compiles in steps:
        seen |= set(buckets)
        assert (compiles, reads, on_host) == (programs + len(seen), steps[0][1], [])
    assert len(seen) >= 3 and logged(tmp_path / "run", "compiles")[0][1] >= compiles


def test_a_mix_of_datasets_equals_the_eager_recipes(case, on_xla, tmp_path):
    script, flags, _ = case("causal_lm")
    parts = {"few": (ROWS[:4], 2), "many": (ROWS[4:], 1)}
    files = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, (rows, _) in parts.items()}
    datasets = {
        name: {"data_path": file, "eval_data_path": file, "weight": parts[name][1]} for name, file in files.items()
    }
    flags |= {"data_path": None, "datasets": json.dumps(datasets), "eval_fraction": None, "global_batch_size": 6}
    flags |= {"disable_dropout": True, "adam_epsilon": 1e-3, "max_steps": 3, "warmup_steps": 1}
    train(script, flags | {"output_dir": tmp_path / "eager"})
    on_xla(flags | {"length_buckets": 96}, 2)
    assert_close_runs(tmp_path / "run", tmp_path / "eager")
    assert logged(tmp_path / "run", "few/rows") == [(1, 4), (2, 8), (3, 12)]
    for name in ("eval_few/loss", "eval_many/loss"):
        assert logged(tmp_path / "run", name) == [(3, pytest.approx(logged(tmp_path / "eager", name)[0][1], rel=2e-4))]


def test_a_run_crosses_from_xla_to_torchrun_and_back(case, on_xla, tmp_path):
    script, flags, _ = case("causal_lm")
    flags |= {"disable_dropout": True, "adam_epsilon": 1e-3, "max_steps": 6, "length_buckets": None}
    on_xla(flags | {"stop_after_step": 2, "fsdp": True, "length_buckets": 96}, 4)
    assert "Resuming" in train(script, flags | {"stop_after_step": 4, "fsdp": True}, ranks=2)
    assert "Resuming" in on_xla(flags | {"fsdp": True, "length_buckets": 96}, 2)
    train(script, flags | {"output_dir": tmp_path / "eager"})
    assert_close_runs(tmp_path / "run", tmp_path / "eager")


def test_with_dropout_a_stopped_run_ends_with_the_same_bits_and_exports_its_best(case, on_xla, tmp_path):
    _, flags, _ = case("classify")
    flags |= {"fsdp": True, "length_buckets": 96, "eval_fraction": 0.3, "eval_steps": 1, "learning_rate": 0.05}
    flags |= {"metric_for_best_model": "loss", "greater_is_better": True, "logging_steps": 3}
    on_xla(flags | {"stop_after_step": 2}, 2)
    on_xla(flags, 2)
    on_xla(flags | {"output_dir": tmp_path / "unbroken"}, 2)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    best, loss = max(logged(tmp_path / "run", "eval_loss"), key=lambda entry: entry[1])
    assert best < 4 and json.loads((tmp_path / "run/results.json").read_text())["eval_loss"] == pytest.approx(loss)
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(tmp_path / f"run/checkpoint-{best}"))


def test_checkpointing_repeats_the_dropout_and_bf16_stays_near(case, on_xla, tmp_path):
    _, flags, _ = case("causal_lm")
    flags |= {"optim": "sgd", "learning_rate": 0.1, "length_buckets": 96, "per_device_train_batch_size": 4}
    on_xla(flags | {"output_dir": tmp_path / "plain"}, 2)
    on_xla(flags | {"gradient_checkpointing": True}, 2)
    assert_close_runs(tmp_path / "run", tmp_path / "plain")
    on_xla(
        flags
        | {"gradient_checkpointing": True, "fsdp": True, "mixed_precision": "bf16", "output_dir": tmp_path / "half"},
        2,
    )
    half, full = (logged(tmp_path / folder, "loss") for folder in ("half", "plain"))
    assert half != full
    torch.testing.assert_close(half, full, rtol=0.02, atol=0)


def test_a_non_finite_step_moves_nothing_and_is_named_later(case, on_xla, tmp_path):
    script, flags, _ = case("classify")
    flags |= {"logging_steps": 4, "disable_dropout": True, "adam_epsilon": 1e-3}
    xla = edited(XLA, tmp_path, wrap("net.divisor", "{} * (step != 1)", within="prepare"))
    assert "step 2: non-finite gradient" in on_xla(flags | {"length_buckets": 96}, 2, xla)
    eager = edited(script, tmp_path, arguments("scaler.scale", {0: "{} / (step != 1)"}))
    train(eager, flags | {"output_dir": tmp_path / "eager"})
    assert logged(tmp_path / "run", "skipped") == [(2, True), (4, False)]
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(tmp_path / "eager/model"), atol=1e-5, rtol=0)


def test_rawloop_check_passes_with_devices_for_ranks(case):
    _, flags, _ = case("tag_tokens")
    assert_passes_check(XLA, flags | {"length_buckets": 48})


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_runs_as_it_is(name, gpt2_folder, on_xla, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", PRESETS[name][1] * 4)
    flags = {"task": name, "model_name_or_path": gpt2_folder, "data_path": data, "eval_data_path": data}
    on_xla(flags | {"max_length": 64, "max_steps": 1, "output_dir": tmp_path / "run"})
    assert [step for step, loss in logged(tmp_path / "run", "eval_loss") if loss > 0] == [1]
    assert (tmp_path / "run/samples.jsonl").exists() == (
        "objective: causal" in (text := (tmp_path / "run/run.yaml").read_text()) or "objective: director" in text
    )
    assert "is finished" in on_xla({"config": tmp_path / "run/run.yaml"})


def test_with_no_arguments_it_learns_its_sample(on_xla, tmp_path):
    on_xla({}, cwd=tmp_path)
    assert json.loads(next(tmp_path.glob("runs/*/results.json")).read_text())["eval_accuracy"] > 0.95


def test_mistakes(case):
    _, flags, _ = case("classify")
    assert "unsynchronised" in refused(XLA, flags, ranks=2)
    assert "the longest row" in refused(XLA, flags | {"length_buckets": 8})
    assert "Did you mean nsmc" in refused(XLA, {"task": "nsmcc"})
    assert "not for causal_lm" in refused(XLA, {"task": "causal_lm", "config": "nsmc"})


def test_chats_whose_replies_are_branches_equal_the_eager_recipes(case, on_xla, tmp_path):
    script, flags, _ = case("causal_lm")
    turn = "{{ m.role }}:{{ 'ku ' if loop.last and m.role != 'user' }}{{ m.content }}</s>"
    (tmp_path / "a.jinja").write_text(
        "{% for m in messages %}" + turn + "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    exchange = [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "be bi"}]
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": exchange * count} for count in (1, 2, 3)])
    flags |= {"data_path": chats, "eval_data_path": chats, "chat_template": tmp_path / "a.jinja", "max_steps": 2}
    flags |= {"disable_dropout": True, "adam_epsilon": 1e-3}
    assert "2 whose earlier replies the template rewrites" in train(script, flags | {"output_dir": tmp_path / "eager"})
    on_xla(flags | {"length_buckets": 128})
    assert_close_runs(tmp_path / "run", tmp_path / "eager")
