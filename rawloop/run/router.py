"""The router loss of a mixture of experts is added or refused, and never left out in silence."""

from typing import Any

from rawloop.errors import UsageError
from rawloop.models.forward import wants_router_loss
from rawloop.run.plan import Plan


def refuse_router_loss(config: Any, plan: Plan) -> None:
    """For a recipe that cannot add a router loss: refuse to begin a run on a model whose config asks for one."""
    if wants_router_loss(config) and plan.total and not plan.start:
        raise UsageError(
            "This model's config asks for a router loss, which this recipe cannot add. To train without it, copy its "
            "config.json, set output_router_logits to false in the copy, and give that file as --config_name."
        )
