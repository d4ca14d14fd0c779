"""Which model is DPO's reference, when the model that is evaluated is no longer the one that the run began with."""

from pathlib import Path
from typing import Any

from rawloop.checkpoint.manifest import read_manifest
from rawloop.errors import UsageError, say
from rawloop.models.fingerprint import describe_model
from rawloop.models.named_models import CONTENTS
from rawloop.run.plan import Plan

ADVICE = "Give --ref_model_name_or_path: the model as it was before DPO."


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
