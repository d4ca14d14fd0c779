"""The arithmetic of PEFT's plain LoRA layers, with fewer passes over the activations and no copy of them kept.

PEFT still owns the adapters, their files and merging. Its own forward scales and adds whole outputs, and with dropout
keeps two more copies of each layer's input. On a CPU, a step of SmolLM2-135M is about 1.2 times as fast this way, in
0.6 of the memory. It serves compiled layers too, as the compiler does not move the scaling to the narrow side.
"""

from functools import cache
from typing import Any, cast

import torch
from peft.tuners.lora import Linear, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn


class LeanLinear(Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        name = _only_adapter(self, self.lora_A)
        if not name or self.lora_variant or args or kwargs or self.lora_bias[name]:
            return super().forward(x, *args, **kwargs)
        result = self.base_layer(x.reshape(-1, x.shape[-1]))
        rate = getattr(self.lora_dropout[name], "p", 0.0) * self.lora_dropout[name].training
        down, up = (cast(Tensor, layers[name].weight).to(result.dtype) for layers in (self.lora_A, self.lora_B))
        rows = x.reshape(-1, x.shape[-1]).to(result.dtype)
        if torch.compiler.is_compiling():  # the compiler fuses the dropout and the sum, and chooses what to keep
            narrow = nn.functional.linear(nn.functional.dropout(rows, rate) if rate else rows, down)
            return (result + (narrow * self.scaling[name]) @ up.T).view(*x.shape[:-1], result.shape[-1])
        narrow = _DroppedProduct.apply(rows, down, rate) if rate else nn.functional.linear(rows, down)
        return result.addmm_(narrow * self.scaling[name], up.T).view(*x.shape[:-1], result.shape[-1])


class LeanExperts(ParamWrapper):
    """PEFT registers a parametrisation for each forward, and torch checks that by computing the weight twice more."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (name := _only_adapter(self, self.lora_A)):
            return super().forward(x, *args, **kwargs)
        left, right, scale = self.get_delta_factors(name)
        with torch.autocast(x.device.type, enabled=False):
            weight = torch.baddbmm(self.get_param(), left, right, alpha=scale)
        owner = next(path for path, part in self.base_layer.named_modules() if part is self.get_base_layer())
        adapted = {f"{owner}.{self.parameter_name}".lstrip("."): weight}
        return torch.func.functional_call(self.base_layer, adapted, (x, *args), kwargs, tie_weights=False)


class LeanHeadRows(TrainableTokensLayer):
    """PEFT copies the whole head to put a few trained rows in, and so also computes the whole head's gradient."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (name := _only_adapter(self, self.trainable_tokens_delta)):
            return super().forward(x, *args, **kwargs)
        logits, bias = self.base_layer(x), self.base_layer.bias
        tokens = _on_device(tuple(self.token_indices[name]), x.device)
        rows = self.trainable_tokens_delta[name].to(x.dtype)
        trained = nn.functional.linear(x, rows, None if bias is None else cast(Tensor, bias)[tokens])
        return logits.index_copy_(-1, tokens, trained.to(logits.dtype))


@cache
def _on_device(tokens: tuple[int, ...], device: torch.device) -> Tensor:
    """It is made once and kept, because the sampler's CUDA graph cannot replay a copy from the host."""
    with torch.inference_mode(False):
        return torch.tensor(tokens, device=device)


def _only_adapter(layer: Any, adapters: Any) -> str | None:
    name, *others = layer.active_adapters or [""]
    return name if name in adapters and not (others or layer.disable_adapters or layer.merged) else None


class _DroppedProduct(torch.autograd.Function):
    """`dropout(rows) @ down.T`. It keeps the rows, which other layers keep too, and one byte for each entry."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor, rate: float) -> Tensor:
        if rows.is_cpu:
            kept, ctx.scale = kept_entries(rows.shape, rate)
        else:
            kept, ctx.scale = torch.empty_like(rows, dtype=torch.uint8).bernoulli_(1 - rate), 1 / (1 - rate)
        ctx.save_for_backward(rows, down, kept)
        return (kept.to(rows.dtype).mul_(rows) @ down.T).mul_(ctx.scale)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, down, kept = ctx.saved_tensors
        grad, mask = grad * ctx.scale, kept.to(rows.dtype)
        rows_grad = (grad @ down).mul_(mask) if ctx.needs_input_grad[0] else None
        return rows_grad, grad.T @ mask.mul_(rows) if ctx.needs_input_grad[1] else None, None


def kept_entries(shape: torch.Size, rate: float) -> tuple[Tensor, float]:
    """Return, on the CPU, a byte of 1 or 0 for each entry, and the factor that makes up for those that are dropped.

    It draws 16 random bits an entry, where torch draws 64. So the rate is rounded to a multiple of 1/65,536.
    """
    dropped, count = min(round(rate * 2**16), 2**16 - 1), shape.numel()
    bits = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    return (bits[:count].view(shape) >= dropped - 2**15).view(torch.uint8), 2**16 / (2**16 - dropped)


def make_lean(model: nn.Module, *, linear: bool = True) -> None:
    for layer in model.modules():
        if type(layer) is Linear and linear:
            layer.__class__ = LeanLinear
        elif type(layer) is ParamWrapper and layer.num_experts > 1 and hasattr(layer, "get_delta_factors"):
            layer.__class__ = LeanExperts
        elif type(layer) is TrainableTokensLayer and type(layer.base_layer) is nn.Linear:
            layer.__class__ = LeanHeadRows
