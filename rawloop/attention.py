"""Attention over a flat sequence, in which each token sees only its own row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from rawloop.flash import suits_flash, varlen_kernel

# Neighbouring rows share one call, under a small mask, while they fit in this many tokens. A call for each short row
# would cost more than the products that the mask wastes.
CPU_GROUP_TOKENS, ACCELERATOR_GROUP_TOKENS = 64, 1024
BLOCK_TOKENS = 1024  # a long row that needs a mask attends with so many queries at a time


class FlatRows(Protocol):
    lengths: list[int]
    token_rows: Tensor
    position_ids: Tensor


@dataclass
class Segments:
    lengths: list[int]
    token_rows: Tensor
    position_ids: Tensor


class RowLayout:
    """Says that row r of the queries attends to row r of the keys, and cuts both into groups of whole rows.

    A row may have more keys than queries, as in cross-attention or after a prefix. Causality and windows go by
    `position_ids`, so a row whose positions go on from a prefix sees all of that prefix. If rows share a prefix,
    `key_index` says which of the sequence's tokens each key is.
    """

    def __init__(self, queries: FlatRows, keys: FlatRows, key_index: Tensor | None = None) -> None:
        self.query_rows, self.query_positions = queries.token_rows, queries.position_ids
        self.key_rows, self.key_positions = keys.token_rows, keys.position_ids
        self.shares_keys = key_index is not None
        self.key_index = (
            torch.arange(len(self.key_rows), device=self.key_rows.device) if key_index is None else key_index
        )
        self.windows: set[int | None] = set()  # those that the layers have asked for
        self.mixers: set[Any] = set()  # those of a hybrid model that have followed it
        limit = CPU_GROUP_TOKENS if self.query_rows.is_cpu else ACCELERATOR_GROUP_TOKENS
        groups: list[tuple[int, int, int]] = []  # the queries, keys and rows in each
        for query_count, key_count in zip(queries.lengths, keys.lengths, strict=True):
            fits = groups and max(groups[-1][0] + query_count, groups[-1][1] + key_count) <= limit
            before = groups.pop() if fits else (0, 0, 0)
            groups.append((before[0] + query_count, before[1] + key_count, before[2] + 1))
        self.query_counts, self.key_counts, self.row_counts = map(list, zip(*groups, strict=True))
        self.masks: dict[tuple[bool, int | None, torch.dtype], list[Tensor | None]] = {}
        # A compiled layer reads only what follows. It would be compiled again for every new list of numbers.
        self.lengths = torch.tensor([*queries.lengths, *keys.lengths], device="cpu")
        # These need only be upper bounds. They are at least 2, because a size of 1 would be compiled separately.
        self.longest, self.largest_group = (max(2, *queries.lengths), max(2, *keys.lengths)), max(2, *self.query_counts)
        self.kernel = varlen_kernel(self.query_rows.device)
        if self.kernel:  # where each row's queries start, and its keys; found on the device, which so waits for no copy
            numbers = torch.arange(len(queries.lengths) + 1, device=self.query_rows.device)
            self.starts = [torch.searchsorted(r, numbers, out_int32=True) for r in (self.query_rows, self.key_rows)]

    def group_masks(self, causal: bool, window: int | None, dtype: torch.dtype) -> list[Tensor | None]:
        """Return each group's additive mask, or None if it is one row that needs none. All layers share them."""
        if (causal, window, dtype) not in self.masks:
            queries = torch.stack([self.query_rows, self.query_positions]).split(self.query_counts, dim=1)
            keys = torch.stack([self.key_rows, self.key_positions]).split(self.key_counts, dim=1)
            groups = zip(queries, keys, self.row_counts, strict=True)
            self.masks[causal, window, dtype] = [_mask(*group, causal, window, dtype) for group in groups]
        return self.masks[causal, window, dtype]


def _mask(
    queries: Tensor, keys: Tensor, rows: int, causal: bool, window: int | None, dtype: torch.dtype
) -> Tensor | None:
    # With a short shared prefix, padding the queries lets us use is_causal, which is quicker than an explicit mask.
    is_triangle = queries.shape[1] <= keys.shape[1] <= min(2 * queries.shape[1], window or keys.shape[1])
    if rows == 1 and (is_triangle or not causal):
        return None
    if rows == 1:  # Only the last block's mask is made. It depends on distance alone, so it serves the others too.
        queries = queries[:, -BLOCK_TOKENS:]
        keys = keys[:, -(queries.shape[1] + window - 1) :] if window else keys
    (query_rows, query_positions), (key_rows, key_positions) = queries[:, :, None], keys
    visible = query_rows == key_rows
    if causal:
        visible &= key_positions <= query_positions
    if causal and window:
        visible &= key_positions > query_positions - window
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def attend_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: RowLayout,
    *,
    causal: bool,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
    softcap: float | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    may_share: bool = True,
    without_flash: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Take `[1, heads, tokens, size]` tensors, and return the attention's output as `[1, tokens, heads, size]`.

    Keys and values may have fewer heads than the queries. With `causal`, a token sees the last `window` tokens, itself
    included. `relative_bias` is added to the scores; it depends only on distance, and covers the largest group.
    `sinks` has a score for each head, which takes part in every softmax and stands for no token.
    `may_share` says whether other batches may be prefix trees, and `without_flash` replaces `attend_in_groups`.
    """
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else query.dtype
    if not layout.kernel or softcap or relative_bias is not None or not suits_flash(query, value, dtype, dropout):
        attend, size = without_flash or attend_in_groups, value.shape[-1]
        if sinks is not None:
            scale = scale or query.shape[-1] ** -0.5
            query, key, value = _widened_for_sinks(query, key, value, sinks / scale)
        settings = causal, scale, dropout, window, softcap, sinks is not None
        output = attend(query, key, value, relative_bias, layout, dtype, *settings)
        return output if sinks is None else output[..., :size]
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if causal and may_share and torch.compiler.is_compiling():
        # It gathers whether or not rows share keys, so that one graph serves both. In fp32 the gradient's sum is fused.
        key, value = key.float()[layout.key_index], value.float()[layout.key_index]
    elif layout.shares_keys:
        key, value = (tensor.index_select(0, layout.key_index) for tensor in (key, value))
    tensors = [tensor.to(dtype) for tensor in (query, key, value)]
    options = {"causal": causal, "window": window, "scale": scale, "dropout": dropout, "sinks": sinks}
    return layout.kernel(*tensors, *layout.starts, *layout.longest, **options)[None]


def _widened_for_sinks(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> list[Tensor]:
    """Give the queries a last column with their sink's score. Only one extra key, which each call adds, is 1 there.

    So any kernel computes the sinks and their gradient. Fused ones need heads of one size, and a multiple of 8.
    """
    column = scores[:, None, None].expand(*query.shape[:-1], 1).to(query.dtype)
    return [torch.cat([F.pad(query, (0, 7)), column], dim=-1), F.pad(key, (0, 8)), F.pad(value, (0, 8))]


def attend_in_groups(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    relative_bias: Tensor | None,
    layout: RowLayout,
    dtype: torch.dtype,
    causal: bool,
    scale: float | None,
    dropout: float,
    window: int | None,
    softcap: float | None,
    has_sinks: bool,
) -> Tensor:
    """Attend with one call for each of the layout's groups."""
    by_formula = softcap is not None
    if layout.shares_keys:
        key, value = (one.transpose(1, 2).index_select(1, layout.key_index).transpose(1, 2) for one in (key, value))
    if key.shape[1] != query.shape[1] and (by_formula or not query.is_cpu):
        # CUDA's kernel for masks and for fp32 takes no grouped heads, and its fallback holds all the scores.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))

    def split(tensor: Tensor, counts: list[int]) -> list[Tensor]:
        # Splitting with tokens first gives gradients the memory order that the projections need.
        return [part.transpose(1, 2) for part in tensor.transpose(1, 2).split(counts, dim=1)]

    outputs = []
    groups = split(query, layout.query_counts), split(key, layout.key_counts), split(value, layout.key_counts)
    masks = layout.group_masks(causal, window, dtype)
    blocks = [block for group in zip(*groups, masks, strict=True) for block in _in_blocks(*group, window)]
    for q, k, v, mask in blocks:
        if has_sinks:  # its key comes first, where every query sees it, and its value is 0
            k = torch.cat([F.pad(torch.ones_like(k[:, :, :1, :1]), (k.shape[-1] - 1, 0)), k], dim=2)
            v, mask = F.pad(v, (0, 0, 1, 0)), None if mask is None else F.pad(mask, (1, 0))
        if filled := k.shape[2] - q.shape[2] if mask is None and causal else 0:
            q = F.pad(q, (0, 0, filled, 0))
        if mask is None and causal and (by_formula or relative_bias is not None):
            mask = torch.full((q.shape[2], k.shape[2]), -torch.inf, dtype=dtype, device=q.device).triu(1)
        if relative_bias is not None:
            first = k.shape[2] - q.shape[2]  # the queries are the last of the keys
            mask = relative_bias[..., first : k.shape[2], : k.shape[2]] + (0 if mask is None else mask)
        if softcap is not None:
            output = _by_formula(q, k, v, mask, scale or q.shape[-1] ** -0.5, dropout, softcap)
        else:
            is_causal, grouped = causal and mask is None, q.shape[1] != k.shape[1]
            output = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=grouped)
        outputs.append((output[:, :, filled:] if filled else output).transpose(1, 2))
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int | None) -> list[tuple[Any, ...]]:
    """Cut a row whose mask covers only its last block into blocks of queries, each with the keys that it can see."""
    if mask is None or mask.shape == (q.shape[2], k.shape[2]):
        return [(q, k, v, mask)]
    blocks, stop = [], k.shape[2] - q.shape[2]
    for part in q.split(len(mask), dim=2):
        stop += part.shape[2]
        seen = min(stop, part.shape[2] + window - 1) if window else stop
        blocks.append((part, k[:, :, stop - seen : stop], v[:, :, stop - seen : stop], mask[-part.shape[2] :, -seen:]))
    return blocks


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On recent GPUs torch prefers cuDNN's attention, which spends up to a second on a plan for each new shape."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def _by_formula(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float, softcap: float
) -> Tensor:
    """torch's fused kernels cannot cap the scores."""
    scores = softcap * torch.tanh((q * scale) @ k.transpose(2, 3) / softcap)
    weights = (scores if mask is None else scores + mask).softmax(-1, torch.promote_types(q.dtype, torch.float32))
    return F.dropout(weights.to(v.dtype), dropout) @ v
