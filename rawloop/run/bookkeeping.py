"""What a loop needs from its flags and its plan: an optimizer, resuming, saving and a refusal. None of it steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rawloop.checkpoint.loading import load_checkpoint
from rawloop.checkpoint.optimizer_state import Optimizers
from rawloop.checkpoint.saving import save_checkpoint
from rawloop.errors import UsageError
from rawloop.models.forward import wants_router_loss
from rawloop.muon_and_8bit import MuonWithAdamW, adamw_8bit
from rawloop.run.flags import OptimizerFlags, RunFlags, as_group
from rawloop.run.plan import Plan

Modules = Mapping[str, nn.Module] | None


def choose_optimizer(args: OptimizerFlags, groups: list[dict[str, Any]], model: nn.Module) -> torch.optim.Optimizer:
    """Return the optimizer that `--optim` names, for these groups. Any other of `torch.optim` may take its place."""
    lr = as_group(args, RunFlags).learning_rate
    adam: dict[str, Any] = {"lr": lr, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=lr)
    if args.optim == "muon":
        return MuonWithAdamW(groups, model, **adam)
    if args.optim == "adamw_8bit":
        return adamw_8bit(groups, **adam)
    is_on_xla = groups[0]["params"][0].device.type == "xla"  # which has no fused kernel
    return torch.optim.AdamW(groups, fused=None if is_on_xla else True, **adam)


def resume(
    plan: Plan, model: nn.Module, optimizer: Optimizers, state: dict[str, Any], *, beside: Modules = None
) -> None:
    """Load the plan's checkpoint, if any; when only evaluating, just its weights. Every rank must call it."""
    if plan.checkpoint and plan.total:
        load_checkpoint(plan.checkpoint, model, optimizer, beside=beside, state=state)
    elif plan.checkpoint:
        load_checkpoint(plan.checkpoint, model, beside=beside)


def save(
    plan: Plan,
    done: int,
    model: nn.Module,
    optimizer: Optimizers,
    state: dict[str, Any],
    tokenizer: Any = None,
    *,
    beside: Modules = None,
) -> None:
    """Write the checkpoint after `done` steps, and delete those that the run no longer keeps. Every rank must call it.

    If `state["log"]` has an evaluation of this step, that ranks the checkpoint for `--metric_for_best_model`.
    """
    save_checkpoint(
        plan.output_dir,
        done,
        model,
        optimizer,
        beside=beside,
        state=state,
        tokenizer=tokenizer,
        settings=plan.settings,
        keep=plan.keep,
        score=state["log"].scores.get(done) if "log" in state else None,
        background=plan.saves_in_background,
    )


def refuse_router_loss(config: Any, plan: Plan) -> None:
    """For a recipe that cannot add a router loss: refuse to begin a run on a model whose config asks for one."""
    if wants_router_loss(config) and plan.total and not plan.start:
        raise UsageError(
            "This model's config asks for a router loss, which this recipe cannot add. To train without it, copy its "
            "config.json, set output_router_logits to false in the copy, and give that file as --config_name."
        )
