"""Flash attention's operator as torch documents it, in plain arithmetic, for tests that have no GPU."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from rawloop import flash


def use_plain_flash(monkeypatch):
    """Return a list that gets the queries of each call."""
    calls = []

    def forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
        calls.append(query)
        outputs = []
        for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
            assert q1 - q0 <= max_q and k1 - k0 <= max_k
            ahead = torch.arange(k1 - k0) - (torch.arange(q1 - q0)[:, None] + (k1 - k0) - (q1 - q0))
            mask = (ahead >= -window.get("window_size_left", k1)) & (ahead <= (0 if causal else k1 + q1))
            parts = (part.transpose(0, 1).float() for part in (query[q0:q1], key[k0:k1], value[k0:k1]))
            output = F.scaled_dot_product_attention(*parts, mask, dropout, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(0, 1))
        return [torch.cat(outputs).to(query.dtype)]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(flash, "_has_flash", lambda device: True)
    return calls
