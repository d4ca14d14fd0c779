"""Flash attention's operators as torch and the paper describe them, in plain arithmetic, for tests without a GPU."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from rawloop import flash


def scores_of(query, key, cu_q, cu_k, max_q, max_k, causal, *, scale, seqused_k=None, **window):
    """Return `[heads, queries, keys]`, with minus infinity for each key that a query does not see."""
    mask = torch.full((len(query), len(key)), -torch.inf)
    for row, ((q0, q1), (k0, k1)) in enumerate(zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)):
        k1 = k1 if seqused_k is None else k0 + int(seqused_k[row])
        assert q1 - q0 <= max_q and k1 - k0 <= max_k
        ahead = torch.arange(k1 - k0) - (torch.arange(q1 - q0)[:, None] + (k1 - k0) - (q1 - q0))
        visible = (ahead >= -window.get("window_size_left", k1)) & (ahead <= (0 if causal else k1 + q1))
        mask[q0:q1, k0:k1] = visible.float().log()
    return by_head(query, query) @ by_head(key, query).mT * (scale or query.shape[-1] ** -0.5) + mask


def by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1).transpose(0, 1)


def use_plain_flash(monkeypatch):
    """Return a list that gets the queries of each call."""
    calls = []

    @torch.autocast("cpu", enabled=False)
    def forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
        calls.append(query)
        scores = scores_of(query, key, cu_q, cu_k, max_q, max_k, causal, **options)
        output = F.dropout(scores.softmax(-1), dropout) @ by_head(value, query)
        # As in the real kernel, the log-sum-exp has no gradient.
        return output.transpose(0, 1).to(query.dtype), scores.logsumexp(-1).detach(), *torch.zeros(3)

    @torch.enable_grad()
    def backward(
        grad, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, causal, *random_state, **options
    ):
        """The kernel normalises with the log-sum-exp that it is given, and trusts the output that it is given."""
        assert not dropout and len(random_state) == 2
        inputs = query, key, value = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        scores, values = scores_of(query, key, cu_q, cu_k, max_q, max_k, causal, **options), by_head(value, query)
        grad, weights = by_head(grad, query), (scores - logsumexp[..., None]).exp()
        scores_grad = weights * (grad @ values.mT - (grad * by_head(output, query)).sum(-1, keepdim=True))
        return torch.autograd.grad([scores, values], inputs, [scores_grad, weights.mT @ grad])

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", backward)
    monkeypatch.setattr(flash, "_has_flash", lambda device: True)
    return calls
