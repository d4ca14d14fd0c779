"""What LoRA adapts: linear layers, the experts of a mixture, and the rows of stop tokens that the base never learnt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rawloop.errors import UsageError

FUSED = "gate_up_proj"  # an expert's gate_proj and up_proj, in one tensor
# As a share of a typical row's length. SmolLM2's base models have <|im_end|> within 0.06 of an unused token, the tuned
# ones have it beyond 0.13, and ordinary tokens are further than 0.28 from all others.
TWIN_DISTANCE = 0.1


def is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"


def is_router(name: str) -> bool:
    """A mixture of experts may read this layer's weight directly, so the layer has to stay as it is."""
    return "router" in name or name.rpartition(".")[2] == "gate"


def is_named(name: str, wanted: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{ending}" for ending in wanted))


def refuse_unknown(model: nn.Module, wanted: Sequence[str], flag: str, others: Sequence[str] = ()) -> None:
    """PEFT would pass over a misspelt name among several."""
    names = [*(name for name, _ in model.named_modules()), *others]
    for ending in wanted:
        if not any(is_named(name, [ending]) for name in names):
            layers = [name for name, part in model.named_modules() if hasattr(part, "weight")]
            leaves = sorted({name.rpartition(".")[2] for name in (*layers, *others)})
            raise UsageError(f"--{flag}: the model has no {ending}. It has {', '.join(leaves)}.")


def choose_targets(model: Any, wanted: Sequence[str], *, whole: Sequence[str], r: int, alpha: float) -> dict[str, Any]:
    """Return the arguments of `LoraConfig` that give adapters to what is `wanted`, or by default to all that can.

    That leaves out the head, routers, Mamba's `out_proj`, and whatever is frozen or trained `whole`.
    """
    wanted = [name for name in wanted if name != "all-linear"]
    stacks = _expert_stacks(model)
    refuse_unknown(model, wanted, "lora_target_modules", [name for names in stacks.values() for name in names])
    linear = {name: layer for name, layer in model.named_modules() if is_linear(layer)}
    frozen = [name for name, layer in linear.items() if not layer.weight.requires_grad]
    if not wanted:  # Mamba's fused kernel reads this weight itself, and would pass over an adapter
        frozen += [f"{name}.out_proj" for name, part in model.named_modules() if {"A_log", "D"} <= {*part._parameters}]
    # Gemma 4's towers call a wrapper `q_proj`, and keep the layer itself in `q_proj.linear`.
    wrappers = [name.removesuffix(".linear") for name in linear if is_named(name, [f"{one}.linear" for one in wanted])]
    wanted += sorted({f"{one}.linear" for one in wanted for name in wrappers if is_named(name, [one])})
    frozen += wrappers
    if not stacks:
        return {"target_modules": wanted or "all-linear", "exclude_modules": frozen or None}

    def is_free(name: str) -> bool:
        return name not in frozen and not any(f".{part}." in f".{name}." for part in whole)

    if wanted:
        modules = [name for name, layer in model.named_modules() if is_named(name, wanted) and hasattr(layer, "weight")]
        experts = [stack for stack, names in stacks.items() if any(is_named(name, wanted) for name in names)]
    else:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        modules, experts = [name for name in linear if linear[name] is not head and not is_router(name)], [*stacks]
    experts = [name for name in experts if is_free(name) and model.get_parameter(name).requires_grad]
    # Two matrices in one get twice the rank, at the same scale. PEFT assumes that when it loads such an adapter.
    fused = [rf".*\.{FUSED}"] * any(name.endswith(FUSED) for name in experts)
    return {
        "target_modules": [name for name in modules if is_free(name) and f"{name}.weight" not in stacks],
        "target_parameters": experts or None,
        "rank_pattern": dict.fromkeys(fused, 2 * r),
        "alpha_pattern": dict.fromkeys(fused, 2 * alpha),
    }


def _expert_stacks(model: nn.Module) -> dict[str, list[str]]:
    """Return the tensors that hold one matrix for each expert, each with the names by which a user may ask for it."""
    stacks = {}
    for owner, module in model.named_modules():
        for leaf, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3 and "expert" in f"{owner} {type(module).__name__}".lower():
                parts = [leaf, "gate_proj", "up_proj"] if leaf == FUSED else [leaf]
                stacks[f"{owner}.{leaf}"] = [owner, *(f"{owner}.{part}" for part in parts)]
    return stacks


@torch.no_grad()
def unlearnt_stops(model: Any) -> list[int]:
    """Return the stop tokens whose row in the head is nearly another token's, as rows that were never trained are.

    No change to the layers below could make the model prefer such a token to its twins, so it could never stop.
    """
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    head = model.get_output_embeddings() if stops is not None else None
    if head is None or model.config.is_encoder_decoder or not head.weight.requires_grad:
        return []
    stops = [token for token in torch.tensor(stops).unique().tolist() if token < len(head.weight)]
    rows, lengths, distances = head.weight[stops].float(), [], []
    for part in head.weight.split(4096):  # the whole matrix in fp32 would take gigabytes
        lengths.append((part := part.float()).norm(dim=1))
        distances.append(torch.cdist(rows, part))
    near = torch.cat(distances, dim=1) <= TWIN_DISTANCE * torch.cat(lengths).median()
    return [token for token, count in zip(stops, near.sum(1).tolist(), strict=True) if count > 1]
