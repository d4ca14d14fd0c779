"""Flags for LoRA runs, and a check of their two exports. Importing this skips a test if PEFT is missing."""

import pytest
import torch
import transformers

peft = pytest.importorskip("peft")
LORA = {"lora_r": 4, "lora_alpha": 8}
# The first step has the rate 0, so its checkpoint shows where the adapters began.
PLAIN = {"optim": "sgd", "learning_rate": 0.5, "warmup_steps": 1, "lr_scheduler_type": "constant_with_warmup"}
PLAIN |= {"max_steps": 4, "save_steps": 1, "disable_dropout": True, "max_grad_norm": 0.5}
TOKENS = torch.tensor([[1, 5, 9, 70, 3]])


def base_of(flags, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(flags["model_name_or_path"], dtype=torch.float32)


def assert_exports_agree(flags, base, tokens=TOKENS, **inputs):
    run, kind = flags["output_dir"], type(base)
    before = base(tokens, **inputs).logits
    merged, report = kind.from_pretrained(run / "model", output_loading_info=True)
    logits = peft.PeftModel.from_pretrained(base, run / "adapter")(input_ids=tokens, **inputs).logits
    torch.testing.assert_close(merged(tokens, **inputs).logits, logits, atol=2e-5, rtol=0)
    assert not any(report.values()) and (logits - before).abs().max() > 1e-3
