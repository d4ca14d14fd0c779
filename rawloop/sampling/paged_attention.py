"""Attention of one new token a reply to the keys in its pages."""

from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rawloop.errors import say
from rawloop.flash import suits_flash, varlen_kernel

FLASH_PAGE = 256  # FlashAttention 2 takes only multiples of this many tokens


class PagedRows:
    """The rows of one step. `table` is `[rows, width]`, and each query is at its entry of `positions`."""

    def __init__(self, table: Tensor, positions: Tensor) -> None:
        self.table, self.positions = table.contiguous(), positions
        self.masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        """Take `[rows, heads, size]` and one layer's pages, with the options of `attend_by_row`. Return the former."""
        kind = query.device, query.dtype, query.shape[1], *keys.shape[2:], options.get("sinks") is not None
        suits = varlen_kernel(query.device) and suits_flash(query, values, query.dtype, 0) and not options["softcap"]
        attend = self._flash if suits and _flash_works(*kind) else self._gathered
        return attend(query, keys, values, **options)

    def _gathered(self, query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        (rows, heads, size), cap, sinks = query.shape, options.get("softcap"), options.get("sinks")
        keys, values = (
            pages.index_select(0, self.table.flatten()).view(rows, -1, *pages.shape[2:]).transpose(1, 2)
            for pages in (keys, values)
        )
        if (window := options["window"]) not in self.masks:
            distances = self.positions[:, None] - torch.arange(keys.shape[2], device=keys.device)
            unseen = (distances < 0) | (distances >= (window or keys.shape[2]))
            self.masks[window] = torch.where(unseen, -torch.inf, 0.0)[:, None, None].to(query.dtype)
        # The heads that share a key go in as that key's queries, so that no key is repeated.
        query, mask = query.reshape(rows, keys.shape[1], -1, size), self.masks[window]
        if not cap and sinks is None:
            output = F.scaled_dot_product_attention(query, keys, values, mask, scale=options["scale"])
            return output.reshape(rows, heads, -1)
        # In fp32, as fused kernels have them. Scores in 16 bits would be another policy's.
        scores = query.float() @ keys.float().mT * (options["scale"] or size**-0.5)
        scores = (cap * torch.tanh(scores / cap) if cap else scores) + mask
        output = (scores.softmax(-1) @ values.float()).view(rows, heads, -1)
        return _with_sinks(output, scores.logsumexp(-1).view(rows, heads), sinks).to(query.dtype)

    def _flash(self, query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        query_starts, key_starts, pages = self._flash_arguments
        sides = {"window_size_left": options["window"] - 1, "window_size_right": 0} if options["window"] else {}
        rows = query_starts, key_starts, 1, self.table.shape[1] * FLASH_PAGE
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            query.contiguous(), keys, values, *rows, 0.0, False, False, scale=options["scale"], **sides, **pages
        )
        return _with_sinks(output, logsumexp.T, options.get("sinks")).to(query.dtype)

    @cached_property
    def _flash_arguments(self) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        starts = torch.arange(len(self.table) + 1, dtype=torch.int32, device=self.table.device)
        pages = {"seqused_k": (self.positions + 1).int(), "block_table": self.table.int()}
        return starts, starts * (self.table.shape[1] * FLASH_PAGE), pages


def _with_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score in the softmax, with no value, so it only scales the output down."""
    return output if sinks is None else output * (logsumexp - sinks).sigmoid()[..., None]


@cache
def _flash_works(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, sinks: bool) -> bool:
    """Compare the kernel with gathered pages, on rows that end in several places of pages that are out of order."""
    generator = torch.Generator().manual_seed(0)
    shapes = (3, heads, size), *[(6, FLASH_PAGE, key_heads, size)] * 2, (heads,)
    *inputs, scores = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    rows = PagedRows(torch.tensor([[4, 1], [4, 2], [5, 0]]).to(device), torch.tensor([260, 511, 9]).to(device))
    try:
        for window in (None, 20):
            options: dict[str, Any] = {"window": window, "scale": None, "sinks": scores + 4 if sinks else None}
            found, expected = rows._flash(*inputs, **options), rows._gathered(*inputs, **options)
            if not torch.allclose(found, expected, atol=0.02, rtol=0.02):
                raise RuntimeError("its results differ")
    except (RuntimeError, TypeError) as error:  # before torch 2.12 it takes no pages
        say(f"Sampling is slower, because flash attention cannot read pages here ({error!r:.120}).")
        return False
    return True
