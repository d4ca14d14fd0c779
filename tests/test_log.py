"""The log's figures, and how it stops a run that learns nothing."""

import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from edits import after, edited, prelude, wrap
from launch import CAUSAL_LM, GRPO, LOMO, MINIMAL_LM, logged, refused, train
from text_cases import ONLY_IN_FULL_RECIPES, SAMPLING
from tiny import tiny_config, tiny_llama
from torch.utils.flop_counter import FlopCounterMode

from rawloop.run.log import _score
from rawloop.run.speed import decoder_flops


@pytest.mark.parametrize(
    ("name", "stated", "sign"),
    [
        ("eval_loss", None, -1),
        ("eval_rmse", None, -1),
        ("eval_kl", None, -1),
        ("eval_f1", None, 1),
        ("eval_mse", True, 1),
    ],
)
def test_the_best_checkpoint_has_the_lowest_error_and_the_highest_score(name, stated, sign):
    assert _score(SimpleNamespace(metric_for_best_model=name, greater_is_better=stated), {name: 2.0}) == 2 * sign


@pytest.mark.parametrize(
    ("script", "call", "changes"),
    [(CAUSAL_LM, "net", {}), (LOMO, "objective", {"max_grad_norm": 0}), (MINIMAL_LM, "net", ONLY_IN_FULL_RECIPES)],
    ids=["causal_lm", "lomo", "minimal_lm"],
)
@pytest.mark.parametrize(("steps", "last"), [(3, 3), (30, 20)])
def test_a_run_without_a_gradient_stops_at_step_20_or_its_end(script, call, changes, steps, last, lm_flags, tmp_path):
    copy = edited(script, tmp_path, wrap(call, "0 * {}"), after("seed_step", "print('began', step + 1)"))
    output = train(copy, lm_flags | changes | {"max_steps": steps}, succeeds=False)
    assert "Nothing has been learnt" in output and not (tmp_path / "run/model").exists()
    assert output.count("began ") == last


@pytest.mark.parametrize("learns_at", [None, 0])
def test_a_restart_remembers_whether_there_has_been_a_gradient(learns_at, lm_flags, tmp_path):
    script = edited(CAUSAL_LM, tmp_path, wrap("net", f"(step == {learns_at}) * {{}}"))
    train(script, lm_flags | {"stop_after_step": 2})
    assert ("Nothing has been learnt" in train(script, lm_flags, succeeds=learns_at == 0)) == (learns_at is None)


def test_a_run_whose_every_step_is_skipped_fails(lm_flags, tmp_path):
    assert "No step's gradient was finite" in refused(
        edited(CAUSAL_LM, tmp_path, wrap("net", "torch.nan * {}")), lm_flags
    )


def test_grpo_with_equal_rewards_fails_although_it_has_a_kl_term(lm_flags, tmp_path):
    script = edited(GRPO, tmp_path, prelude("def reward(reply, row): return 0.1"))
    assert "all replies got the same reward" in refused(
        script, lm_flags | SAMPLING | {"beta": 0.1, "weight_decay": 0.1}
    )


def test_ranks_may_log_different_terms(lm_flags, tmp_path):
    own_term = "if rank == 1: log.add(torch.zeros(()), targets=0, rows=0, micro_batches=0, odd=2 * targets)"
    train(edited(CAUSAL_LM, tmp_path, after("scaler.unscale_", own_term)), lm_flags, ranks=2)
    assert logged(tmp_path / "run", "odd") == [(1, 2), (2, 2), (3, 2)]


def test_the_counted_operations_are_torchs_own_count():
    model = tiny_llama(tie_word_embeddings=False)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 40, dtype=torch.long)).logits.sum().backward()
    flops = decoder_flops(model)
    unseen = flops.per_pair * 40 * 39 / 2  # eager attention also multiplies what it then masks
    assert flops.of([(40, 40)], 40) + unseen == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_the_log_gives_tokens_a_second_memory_and_utilisation(causal_flags):
    output = train(CAUSAL_LM, causal_flags | {"peak_tflops": 1e-3, "max_steps": 1}, ranks=2)
    names = ("tokens_per_second", "seconds_per_step", "targets", "mfu", "peak_memory_gib")
    rate, seconds, targets, mfu, memory = (logged(causal_flags["output_dir"], name)[0][1] for name in names)
    assert targets < round(rate * seconds) < 4 * targets and memory > 0.05 and "tokens/s  MFU" in output
    per_token = decoder_flops(tiny_llama()).per_token
    saved = int(re.search(r"saved (\d+)% of the tokens|$", output)[1] or 0) / 100
    assert per_token < mfu * 2e9 / (rate * (1 - saved)) < 2 * per_token


@pytest.mark.skipif("gemma4_text" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")
def test_attentions_cost_follows_each_layers_own_size_of_heads():
    sizes = {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 50}
    config = tiny_config("gemma4_text", layer_types=["sliding_attention", "full_attention"], **sizes)
    assert decoder_flops(transformers.AutoModelForCausalLM.from_config(config)).per_pair == 12 * 2 * (16 + 32)
