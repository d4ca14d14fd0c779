"""The peer of long_rows.py: transformers and torch alone, as most people would write the loop."""

import json
import sys
import time
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

folder, device = Path(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(folder / "model").to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
seconds, tokens = [], []
for rows in map(json.loads, (folder / "steps.jsonl").read_text().splitlines()):
    start = time.perf_counter()
    labels = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-100).to(device)
    loss = model(labels.clamp(min=0), attention_mask=(labels != -100).long(), labels=labels, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    seconds.append(time.perf_counter() - start)
    tokens.append(sum(map(len, rows)))
(folder / "peer.json").write_text(json.dumps({"seconds": seconds[1:], "tokens": tokens[1:]}))
