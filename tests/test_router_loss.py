"""A mixture of experts' router loss is added by each recipe, or refused."""

import pytest
import transformers
from edits import edited, prelude
from launch import CAUSAL_LM, CLASSIFY, DPO, GRPO, MINIMAL_LM, REWARD_MODEL, refused, train
from text_cases import ONLY_IN_FULL_RECIPES, OWN_REWARD, SAMPLING
from tiny import byte_tokenizer, tiny_config


def mixture(folder, weight):
    byte_tokenizer().save_pretrained(folder)
    routers = {"output_router_logits": bool(weight), "router_aux_loss_coef": weight, "num_local_experts": 4}
    config = tiny_config("mixtral", len(byte_tokenizer()), **routers)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def first_loss(script, lm_flags, folder, weight):
    lm_flags = lm_flags | {
        "model_name_or_path": mixture(folder / f"mix{weight}", weight),
        "output_dir": folder / f"run{weight}",
    }
    return float(train(script, lm_flags | {"max_steps": 1}).partition(" loss ")[2].split()[0])


@pytest.mark.parametrize("script", [CAUSAL_LM, DPO, GRPO, MINIMAL_LM], ids=lambda path: path.stem)
def test_the_router_loss_is_added(script, lm_flags, tmp_path):
    if script == GRPO:
        script, lm_flags = edited(GRPO, tmp_path, prelude(OWN_REWARD)), lm_flags | SAMPLING | {"beta": 0.1}
    lm_flags |= ONLY_IN_FULL_RECIPES if script == MINIMAL_LM else {}
    lm_flags |= {"eval_fraction": 0.3, "max_new_tokens": 3} if script == CAUSAL_LM else {}  # it samples too
    without, added = (
        first_loss(script, lm_flags | {"disable_dropout": True}, tmp_path, weight) for weight in (0.0, 0.5)
    )
    # Mixtral's measure is the two experts that a token takes when the load is even, and at most all four.
    assert 0.5 * 1.9 < added - without < 0.5 * 4


@pytest.mark.parametrize("script", [REWARD_MODEL, CLASSIFY], ids=lambda path: path.stem)
def test_a_router_loss_that_cannot_be_added_is_refused_and_the_advice_works(script, lm_flags, tmp_path):
    lm_flags["model_name_or_path"] = mixture(tmp_path / "mix", 0.5)
    assert "cannot add" in refused(script, lm_flags)
    train(script, lm_flags | {"config_name": mixture(tmp_path / "plain", 0.0) / "config.json"})
