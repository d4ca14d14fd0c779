"""Settings are only read after parsing, the loop raises its own errors, and frozen models share one loader."""

import ast
import copy
from dataclasses import dataclass

import pytest
import torch
import transformers
from edits import after, edited
from launch import GRPO, ROOT, logged, train
from tiny import save_tiny, write_jsonl

import rawloop as rl
from rawloop import run
from rawloop.recipes.causal_lm import Args

CPU = torch.device("cpu")
ROWS = [1, 2, 3]


def test_the_library_writes_only_the_defaults_that_the_data_or_the_model_must_give():
    trees = [ast.parse(path.read_bytes()) for path in [*ROOT.glob("rawloop/**/*.py"), *ROOT.glob("recipes/*.py")]]
    nodes = {node for tree in trees for node in ast.walk(tree)}
    parsing = {node for outer in nodes if getattr(outer, "name", "") == "__post_init__" for node in ast.walk(outer)}
    written = {
        node.attr
        for node in nodes - parsing
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "args"
    }
    assert written == {"source_prefix", "use_trajectories", "task"}  # the parser itself clears `task`


def test_a_group_that_lacks_the_flags_that_it_reads_says_which_to_add():
    @dataclass
    class Alone(run.ScheduleFlags):
        pass

    with pytest.raises(TypeError, match=r"Alone lacks RunFlags\. Add run\.TrainingFlags"):
        Alone()


@pytest.mark.parametrize("gives_plan", [True, False])
def test_lora_adapts_what_the_checkpoint_in_the_default_folder_did(gives_plan, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    base = str(save_tiny(tmp_path / "base", "llama"))

    def adapted():
        args = Args(model_name_or_path=base, data_path="rows", lora_r=2, max_steps=4)
        parsed = copy.deepcopy(vars(args))
        plan = run.plan_run(args, "none.py", train=ROWS, valid=None, metrics=[])
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        run.add_lora(model, args, CPU, torch.float32, plan=plan if gives_plan else None)
        rl.save_checkpoint(plan.output_dir, plan.start + 1, model, settings=plan.settings)
        assert vars(args) == parsed
        return plan.start, {name.split(".")[-4] for name, _ in model.named_parameters() if "lora_" in name}

    with monkeypatch.context() as earlier:  # as a release that chose other layers
        earlier.setattr("rawloop.models.lora.choose_targets", lambda *_, **__: {"target_modules": ["q_proj"]})
        assert adapted() == (0, {"q_proj"})
    assert adapted() == (1, {"q_proj"})


@pytest.fixture
def log(tmp_path):
    args = Args(max_steps=50, output_dir=str(tmp_path / "run"))
    return run.Log(args, run.plan_run(args, "none.py", train=ROWS, valid=None, metrics=[]))


def test_the_tenth_skip_in_a_row_is_a_problem_but_a_scaler_backing_off_is_none(log):
    assert not any(log.record_step(step, None, skipped=True) for step in range(1, 10))
    assert log.record_step(10, None, skipped=True, loss_scale=8.0) is None
    assert "10 steps in a row, up to step 11" in log.record_step(11, None, skipped=True)


def test_end_step_raises_what_record_step_returns(log):
    log.end_step(19, 0.0, skipped=False)
    assert "Nothing has been learnt" in log.record_step(20, 0.0, skipped=False)
    with pytest.raises(rl.UsageError, match="Nothing has been learnt"):
        log.end_step(20, 0.0, skipped=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_model_has_its_stored_values_in_the_loops_type(dtype, tmp_path):
    stored = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, "llama")).bfloat16()
    stored.save_pretrained(tmp_path)
    model = run.load_frozen(str(tmp_path), Args(), None, None, dtype)
    assert not model.training and not any(weight.requires_grad for weight in model.parameters())
    assert {weight.dtype for weight in model.parameters() if weight.ndim > 1} == {dtype}
    torch.testing.assert_close(model.state_dict(), stored.state_dict(), atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("family", "auto_class", "error"),
    [("llama", "AutoModel", "--judge has no trained lm_head"), ("bert", "AutoModelForMaskedLM", "--judge: .*causal")],
)
def test_a_frozen_model_that_is_no_causal_language_model_is_blamed_on_its_flag(family, auto_class, error, tmp_path):
    save_tiny(tmp_path, family, getattr(transformers, auto_class))
    with pytest.raises(rl.UsageError, match=error):
        run.load_frozen(str(tmp_path), Args(), None, None, torch.float32, flag="judge")


def test_grpos_reference_stays_in_16_bits(tmp_path):
    base = save_tiny(tmp_path / "base", "llama")
    transformers.AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(base)
    flags = {"model_name_or_path": base, "output_dir": tmp_path / "run", "mixed_precision": "bf16", "beta": 0.5}
    flags["data_path"] = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "ba be", "answer": "1"}] * 4)
    flags |= {"max_steps": 2, "stop_after_step": 1, "logging_steps": 1, "max_new_tokens": 3, "eval_fraction": 0}
    show = after("run.resume", "rl.say(f'{frozen.model.lm_head.weight.dtype} and {model.lm_head.weight.dtype}')")
    assert "torch.bfloat16 and torch.float32" in train(edited(GRPO, tmp_path, show), flags)
    assert logged(tmp_path / "run", "loss")[0][1] == pytest.approx(0, abs=1e-3)  # the two begin level
