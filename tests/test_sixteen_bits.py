"""A GPU's defaults on the CPU: weights stored in 16 bits, computed in 16 bits, with LoRA and without."""

import pytest
import torch
from launch import ROOT, train
from sixteen_bits import RECIPES, train_resume_and_export
from variants import swept

from rawloop.precision import has_bf16

# The stored type, the type to compute in, and whether there is LoRA. Each recipe meets both stored types, and LoRA on
# and off if it has that; causal_lm meets every combination.
EVERY = [(stored, compute, lora) for stored in ("bf16", "fp16") for compute in ("bf16", "fp16") for lora in (0, 1)]
ONE, OTHER = [("bf16", "bf16", 1), ("fp16", "fp16", 0)], [("fp16", "bf16", 1), ("bf16", "bf16", 0)]
MATRIX = dict.fromkeys(RECIPES, ONE) | {
    "causal_lm": EVERY,
    "mixture": OTHER,
    "t5": OTHER,
    "tag_tokens": [("fp16", "fp16", 1), ("bf16", "bf16", 0)],
    "minimal_lm": [("bf16", "bf16", 0), ("fp16", "bf16", 0)],
    "director": [("fp16", "fp16", 0), ("bf16", "bf16", 0)],
}
# Outside the sweep each recipe runs its first combination, and causal_lm those that pair each two choices once.
USUAL = {name: combinations[:1] for name, combinations in MATRIX.items()}
USUAL["causal_lm"] = [("bf16", "bf16", 1), ("bf16", "fp16", 0), ("fp16", "bf16", 0), ("fp16", "fp16", 1)]
CASES = [(name, *one) if one in USUAL[name] else swept(name, *one) for name in MATRIX for one in MATRIX[name]]


@pytest.mark.parametrize(("name", "stored", "compute", "lora"), CASES)
def test_a_recipe_trains_evaluates_samples_resumes_and_exports(name, stored, compute, lora, tmp_path):
    if name == "video_diffusion" and compute == "bf16" and not has_bf16(torch.device("cpu")):
        pytest.skip("this recipe refuses bf16 on a CPU that only emulates it")
    train_resume_and_export(train, name, stored, compute, lora, tmp_path)


def test_no_training_recipe_is_left_out():
    others = {path.stem for path in ROOT.glob("recipes/[a-z]*.py")} - {script.stem for script, *_ in RECIPES.values()}
    assert others == {"generate", "xla_finetune"}
