"""The paths that only an accelerator takes, on a simulated one: see second_device.py."""

import pytest
import second_device
import torch
import transformers
from edits import after, edited, wrap
from family_cases import HYBRIDS
from launch import CAUSAL_LM, GENERATE, as_argv, logged, on_ranks, train, weights
from recipe_cases import RECIPES, exact_flags, recipe
from tiny import tiny_config
from variants import usually

from rawloop.models.probes import refuse_non_causal
from rawloop.text import may_skip_weights, output_head, sample_groups, use_row_attention

pytestmark = pytest.mark.skipif(not second_device.AVAILABLE, reason="this torch has no backends written in Python")


def on_device(script, flags, succeeds=True):
    return on_ranks(1, second_device.run_script, script, as_argv(flags), succeeds=succeeds)


@pytest.mark.parametrize("name", usually(RECIPES, set(RECIPES) - {"tag_tokens", "lomo", "reward_model"}))
def test_a_resumed_run_equals_the_cpus_and_a_step_waits_once(name, translate_flags, tmp_path):
    script, flags = recipe(name, translate_flags, tmp_path, layers=1)
    flags |= exact_flags(script) | {"logging_steps": 4, "gradient_checkpointing": True}
    train(script, flags | {"output_dir": tmp_path / "cpu"})
    on_device(script, flags | {"stop_after_step": 1})
    output = on_device(script, flags)
    for metric in ("loss", "grad_norm", "eval_loss"):
        ours, expected = (logged(tmp_path / folder, metric) for folder in ("run", "cpu"))
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(tmp_path / "cpu/model"), rtol=1e-3, atol=2e-4)
    if name != "vision_language":  # transformers reads from the device while it places the images
        assert output.split("a step begins")[2].count("host waits") == 1


def test_a_batch_of_one_row_waits_no_more_than_any_other(translate_flags, tmp_path):
    script, flags = recipe("causal_lm", translate_flags, tmp_path)
    output = on_device(script, flags | {"logging_steps": 4, "per_device_train_batch_size": 1, "lora_r": 2})
    assert output.split("a step begins")[2].count("host waits") == 1


def test_steered_generation_equals_the_cpus(translate_flags, tmp_path):
    train(*recipe("director", translate_flags, tmp_path))
    model = tmp_path / "run/model"
    for steering in ({"director_class": 1}, {"expert_path": model, "anti_expert_path": tmp_path / "start"}):
        flags = {"model_name_or_path": model, "prompt": ["a", "b a c"], "max_new_tokens": 3} | steering
        answers = train(GENERATE, flags).splitlines()
        assert len(answers) == 2 and set(answers) <= set(on_device(GENERATE, flags).splitlines())


def sample_on_the_device(family):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, 20, **HYBRIDS.get(family, {}))).eval()
    model.generation_config.eos_token_id = [2, 3]
    use_row_attention(model)
    inputs, options = ([[5, 6, 7], [4]], [[0], [1]]), {"count": 4, "max_new_tokens": 12}
    expected = sample_groups(model, *inputs, **options)
    assert len({len(reply) for group in expected for reply in group}) > 2  # so rows leave the batch on the way
    model.register_forward_pre_hook(lambda *_: print("a forward begins"))
    with second_device.switched_on() as device:
        assert sample_groups(model.to(device), *inputs, **options) == expected


@pytest.mark.parametrize("family", ["llama", "lfm2"])  # with keys alone, and with states
def test_sampling_waits_once_in_eight_tokens(family):
    forwards = on_ranks(1, sample_on_the_device, family).split("a forward begins")[1:]
    assert [forward.count("host waits") for forward in forwards] == [1, 1, *[0] * 7, 1, 0, 0, 1]


def probe_with_a_device_at_hand():
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", tie_word_embeddings=True))
    tensors, places = [*model.parameters(), *model.buffers()], set()

    def note(module, inputs):
        places.add((inputs[0].device.type, *(layer.mlp.up_proj.weight.device.type for layer in model.model.layers)))

    model.model.layers[0].mlp.register_forward_pre_hook(note)
    with second_device.switched_on():
        refuse_non_causal(model)
        assert use_row_attention(model) and output_head(model).is_linear() and not may_skip_weights(model)
        model.model.layers[1].spare = torch.nn.Linear(1, 1)
        assert may_skip_weights(model)
        del model.model.layers[1].spare
    assert places == {(second_device.NAME, second_device.NAME, "cpu")}
    assert all(
        now is then and now.is_cpu for now, then in zip([*model.parameters(), *model.buffers()], tensors, strict=True)
    )


def test_probes_run_on_the_device_a_layer_at_a_time_and_leave_the_model_where_it_was():
    on_ranks(1, probe_with_a_device_at_hand)


def test_the_stand_in_notices_a_misplaced_tensor_and_a_hidden_read(translate_flags, tmp_path):
    _, flags = recipe("causal_lm", translate_flags, tmp_path)
    misplaced = edited(CAUSAL_LM, tmp_path, wrap("net", "{} * torch.ones(1)"))
    assert "two devices" in on_device(misplaced, flags, succeeds=False)
    reading = edited(CAUSAL_LM, tmp_path, after("log.record_step", "loss.item()"))
    assert on_device(reading, flags | {"logging_steps": 4}).split("a step begins")[2].count("host waits") == 2
