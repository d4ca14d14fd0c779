"""What stands around a recipe's loop and is written once: flags, the plan of a run, model loading and the log."""

from rawloop.models.loading import load_named, positions_of
from rawloop.run.batching import BatchFlags, ceilings, eval_batches, planned_batches
from rawloop.run.bookkeeping import choose_optimizer, resume, save
from rawloop.run.exits import clean_exit
from rawloop.run.flags import (
    LoopFlags,
    SampleFlags,
    ScheduleFlags,
    TrainingFlags,
    data_sources,
    name_from_changes,
    refuse_unused,
)
from rawloop.run.identity import claim_folder
from rawloop.run.log import Log, json_line
from rawloop.run.lora import LoraFlags, add_lora, add_lora_to_trained_base
from rawloop.run.mixing import MixFlags, mean_losses
from rawloop.run.models import (
    apply_model_flags,
    from_pretrained,
    length_limit,
    load_frozen,
    load_model,
    load_options,
    new_or_pretrained,
)
from rawloop.run.objectives import parse_task
from rawloop.run.outputs import export_model, finish, finish_run, restore_best, stop_run
from rawloop.run.plan import Plan, best_score, due, plan_run
from rawloop.run.router import refuse_router_loss
from rawloop.run.sections import parse_sections
from rawloop.run.settings import flag, parse_settings

__all__ = [
    "BatchFlags",
    "Log",
    "LoopFlags",
    "LoraFlags",
    "MixFlags",
    "Plan",
    "SampleFlags",
    "ScheduleFlags",
    "TrainingFlags",
    "add_lora",
    "add_lora_to_trained_base",
    "apply_model_flags",
    "best_score",
    "ceilings",
    "choose_optimizer",
    "claim_folder",
    "clean_exit",
    "data_sources",
    "due",
    "eval_batches",
    "export_model",
    "finish",
    "finish_run",
    "flag",
    "from_pretrained",
    "json_line",
    "length_limit",
    "load_frozen",
    "load_model",
    "load_named",
    "load_options",
    "mean_losses",
    "name_from_changes",
    "new_or_pretrained",
    "parse_sections",
    "parse_settings",
    "parse_task",
    "plan_run",
    "planned_batches",
    "positions_of",
    "refuse_router_loss",
    "refuse_unused",
    "restore_best",
    "resume",
    "save",
    "stop_run",
]
