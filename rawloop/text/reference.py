"""The reference, which is the model as its run began: GRPO's with LoRA, and DPO's once the model has been trained."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from rawloop.checkpoint.manifest import read_manifest
from rawloop.distributed import local_part
from rawloop.errors import UsageError, say
from rawloop.models.fingerprint import describe_model
from rawloop.models.named_models import CONTENTS
from rawloop.run.plan import Plan

ADVICE = "Give --ref_model_name_or_path: the model as it was before DPO."


def as_it_starts(module: nn.Module) -> Callable[..., Any]:
    """Return a function that runs the module with the weights that it has now. Call it after sharding, before resuming.

    Only the trained weights are copied, so with LoRA it takes no second model. A new adapter starts at zero, which is
    the model with its adapters off. Unlike switching them off, this is also right for an adapter that goes on training.
    """
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    sharded = [part for part in module.modules() if isinstance(part, FSDPModule)]
    at_start = [local_part(weight.detach()).clone() for weight in trained]

    @torch.no_grad()
    def run(*inputs: Any) -> Any:
        weights, was_training = [*map(local_part, trained)], module.training
        now = torch._foreach_mul(weights, 1)  # a copy, in few kernels

        def use(values: Any, training: bool) -> None:
            for part in sharded:  # FSDP and autocast would go on with their copies of the other values
                part.reshard()
            torch.clear_autocast_cache()
            torch._foreach_copy_(weights, values)
            module.train(training)

        use(at_start, training=False)
        try:
            return module(*inputs)
        finally:
            use(now, was_training)

    return run


def choose_reference(plan: Plan) -> tuple[str | None, str | None]:
    """Return the reference's name and revision. Without a name it is the model as it starts, before any checkpoint.

    A run that only evaluates takes the reference that training recorded, because a model is level with itself.
    """
    now = plan.settings
    if plan.total or now["ref_model_name_or_path"]:
        return now["ref_model_name_or_path"], None
    trained = plan.checkpoint or Path(now["model_name_or_path"]).expanduser()
    then: dict[str, Any] = (read_manifest(trained) or {}).get("settings") or {}
    if "ref_model_name_or_path" not in then:
        raise UsageError(f"{trained} has no record of a reference, and cannot be scored against itself. {ADVICE}")
    flag = "ref_model_name_or_path" if then["ref_model_name_or_path"] else "model_name_or_path"
    recorded = then[CONTENTS].get(flag)
    is_same_draw = all(now.get(name) == then[name] for name in then if name.startswith(("seed", "scratch_")))
    is_same_start = now[CONTENTS].get(flag) == recorded and (recorded or is_same_draw)
    if plan.checkpoint and flag == "model_name_or_path" and is_same_start:
        return None, None
    revision = recorded and recorded.get("commit")
    if not recorded or describe_model(then[flag], revision) != recorded:
        raise UsageError(
            f"{trained} was trained against {then[flag] or 'a new model'}, which has changed or gone. {ADVICE}"
        )
    say(f"The reference is {then[flag]}, as when {trained} was trained.")
    return then[flag], revision
