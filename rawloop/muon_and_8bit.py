"""Two optimizers that torch and bitsandbytes nearly have: Muon for a whole model, and 8-bit AdamW for a sharded one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawloop.distributed import is_sharded, local_part, repeated_blocks
from rawloop.errors import import_extra

BLOCK = 256  # bitsandbytes keeps one scale for so many numbers


class MuonWithAdamW(torch.optim.Optimizer):
    """`torch.optim.Muon` for the matrices in the model's layers, and AdamW for embeddings, heads and vectors.

    Muon's steps are scaled to the size of AdamW's, so that one rate serves both. `options` go to AdamW.
    """

    def __init__(self, groups: list[dict[str, Any]], model: nn.Module, *, lr: float, **options: Any) -> None:
        layers = (layer for block in repeated_blocks(model) for layer in block.modules())
        hidden = {w for layer in layers if not isinstance(layer, nn.Embedding) for w in layer.parameters(recurse=False)}

        def chosen(for_muon: bool) -> list[dict[str, Any]]:
            parts = [[w for w in group["params"] if (w in hidden and w.ndim == 2) == for_muon] for group in groups]
            return [group | {"params": part} for group, part in zip(groups, parts, strict=True) if part]

        self.parts: list[torch.optim.Optimizer] = []
        if matrices := chosen(True):
            self.parts.append(torch.optim.Muon(matrices, lr=lr, adjust_lr_fn="match_rms_adamw"))
        if others := chosen(False):
            self.parts.append(torch.optim.AdamW(others, lr=lr, fused=True, **options))
        super().__init__([group for part in self.parts for group in part.param_groups], {"lr": lr})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        groups = iter(self.param_groups)
        for part in self.parts:  # loading a checkpoint replaces the groups and the state, so they are handed over anew
            part.param_groups, part.state = [next(groups) for _ in part.param_groups], self.state
            part.step()


def adamw_8bit(groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
    """Return bitsandbytes' AdamW8bit, or for sharded weights the same update in a form that they allow."""
    bitsandbytes = import_extra("bitsandbytes", "8-bit AdamW")
    is_any_sharded = any(is_sharded(weight) for group in groups for weight in group["params"])
    return (ShardedAdamW8bit if is_any_sharded else bitsandbytes.optim.AdamW8bit)(groups, **options)


class ShardedAdamW8bit(torch.optim.Optimizer):
    """Runs bitsandbytes' kernel on each rank's rows.

    No block of numbers spans two rows, so the state does not depend on the number of ranks. Vectors, and matrices
    narrower than a block, have ordinary fp32 state.
    """

    def __init__(self, groups: Any, *, lr: float, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> None:
        from bitsandbytes.functional import create_dynamic_map

        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.01})
        self.levels = [create_dynamic_map(signed=signed) for signed in (True, False)]

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight] = self.state[weight] or _new_state(weight)
                state["step"] += 1
                if local_part(weight).numel():
                    self._update(local_part(weight), local_part(weight.grad), state, group)

    def _update(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        from bitsandbytes import functional

        first, second = local_part(state["exp_avg"]), local_part(state["exp_avg_sq"])
        (beta1, beta2), lr = group["betas"], group["lr"]
        options = {"eps": group["eps"], "step": state["step"], "lr": lr, "weight_decay": group["weight_decay"]}
        if first.is_floating_point():
            return functional.optimizer_update_32bit(
                "adam", grad, weight, first, beta1, state2=second, beta2=beta2, **options
            )
        rows, spare = weight.view(len(weight), -1), first.shape[1] - weight[0].numel()
        padded, grad = (F.pad(tensor.reshape(rows.shape), (0, spare)) if spare else tensor for tensor in (rows, grad))
        self.levels = [levels.to(weight.device) for levels in self.levels]
        options |= {"qmap1": self.levels[0], "absmax1": local_part(state["scale"]).view(-1)}
        options |= {"qmap2": self.levels[1], "absmax2": local_part(state["scale_sq"]).view(-1)}
        flat: Any = (tensor.reshape(-1) for tensor in (grad, padded, first, second))
        update: Any = functional.optimizer_update_8bit_blockwise
        update("adam", *flat, beta1, beta2, 0.0, 0.0, **options)
        if spare:
            rows.copy_(padded[:, :-spare])


def _new_state(weight: Any) -> dict[str, Any]:
    width = weight.shape[1:].numel()
    if width < BLOCK:
        return {"step": 0, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}

    def zeros(columns: int, dtype: torch.dtype) -> Tensor:
        from torch.distributed.tensor import DTensor

        # `from_local` would move real values to the mesh's device, away from weights that are offloaded.
        empty = torch.empty((len(local_part(weight)), columns), dtype=dtype, device="meta")
        layout: Any = {"shape": torch.Size([len(weight), columns]), "stride": (columns, 1)}
        if is_sharded(weight):
            empty = DTensor.from_local(empty, weight.device_mesh, weight.placements, **layout)
        return torch.zeros_like(empty, device=weight.device)

    blocks = -(-width // BLOCK)
    codes = {name: zeros(blocks * BLOCK, torch.uint8) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": 0, **codes, **{name: zeros(blocks, torch.float32) for name in ("scale", "scale_sq")}}
