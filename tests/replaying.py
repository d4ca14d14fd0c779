"""What a GPU does for the sampler, on a CPU: a trace in place of a CUDA graph, and flash attention on pages."""

from functools import cache

import torch
from flash_on_cpu import use_plain_flash
from torch.fx.experimental.proxy_tensor import make_fx

from rawloop.sampling import graphs, paged_attention


def record_trace(step):
    """As a CUDA graph, the trace keeps the step's operators, tensors and numbers, and runs none of its Python."""
    results = []
    trace = make_fx(lambda: results.append(result := step()) or result)()

    def replay():
        with torch.autocast("cpu", enabled=False):
            results[0].copy_(trace())

    return replay, results[0]


def replay_traces(monkeypatch, record=record_trace):
    """Return a list that gets each recorded step's number of replays."""
    counts = []

    def counted(step):
        replay, result = record(step)
        at = len(counts)
        counts.append(0)

        def replay_and_count():
            counts[at] += 1
            replay()

        return replay_and_count, result

    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda: counted)
    return counts


def use_paged_flash(monkeypatch, change=lambda table: table):
    """Add pages, as torch documents them, to the plain flash operator. Return a list that gets each call's table."""
    use_plain_flash(monkeypatch)
    plain, tables = torch.ops.aten._flash_attention_forward, []

    def forward(query, key, value, cu_q, cu_k, *numbers, seqused_k=None, block_table=None, **options):
        if block_table is not None:
            assert key.shape[1] % 256 == 0 and {cu_q.dtype, seqused_k.dtype, block_table.dtype} == {torch.int32}
            tables.append(block_table)
            rows = [*zip(change(block_table), seqused_k, strict=True)]
            key, value = (torch.cat([one[pages].flatten(0, 1)[:used] for pages, used in rows]) for one in (key, value))
            cu_k = torch.nn.functional.pad(seqused_k.cumsum(0), (1, 0))
            numbers = *numbers[:3], options.get("window_size_right") == 0, False
        return plain(query, key, value, cu_q, cu_k, *numbers, **options)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(paged_attention, "_flash_works", cache(paged_attention._flash_works.__wrapped__))
    return tables
