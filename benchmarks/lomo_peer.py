"""The peers in `lomo.py`: lomo-optim as its README uses it, and AdamW, on the same model and tokens."""

import json
import sys
import time
from pathlib import Path

import torch
from harness import read_jsonl
from transformers import AutoModelForCausalLM

folder, name, variant, steps = Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
rows = read_jsonl(folder / "rows.jsonl")
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train().to(device)
model.activation_checkpointing_enable({"use_reentrant": False})
if variant == "adamw":
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
else:
    from lomo_optim import Lomo

    clipping = {"clip_grad_norm": 1.0} if variant == "clipped" else {}
    optimizer = Lomo(model, lr=1e-4, **clipping)

seconds, per_step = [], len(rows) // steps
for step in range(steps):
    start = time.perf_counter()
    tokens = torch.tensor([row["input_ids"] for row in rows[step * per_step : (step + 1) * per_step]]).to(device)
    loss = model(tokens, labels=tokens, use_cache=False).loss
    if variant == "adamw":
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    else:
        if variant == "clipped":
            optimizer.grad_norm(loss)
            loss = model(tokens, labels=tokens, use_cache=False).loss
        optimizer.fused_backward(loss, 1e-4)
    if device == "cuda":
        torch.cuda.synchronize()
    seconds.append(time.perf_counter() - start)
(folder / "peer.json").write_text(json.dumps({"seconds": seconds[steps // 2 :]}))
