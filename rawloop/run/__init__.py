"""What stands around a recipe's loop and is written once: flags, the plan of a run, model loading and the log."""

from rawloop.models.loading import load_named, positions_of
from rawloop.run.batching import BatchFlags, ceilings, eval_batches, planned_batches
from rawloop.run.bookkeeping import choose_optimizer, refuse_router_loss, resume, save
from rawloop.run.datasets import MixFlags, mean_losses
from rawloop.run.exits import clean_exit
from rawloop.run.flags import LoopFlags, SampleFlags, ScheduleFlags, TrainingFlags, name_from_changes, refuse_unused
from rawloop.run.identity import claim_folder
from rawloop.run.log import Log, json_line
from rawloop.run.lora import add_lora
from rawloop.run.lora import add_lora_to_trained_base as add_lora_to_trained_base
from rawloop.run.lora_flags import LoraFlags
from rawloop.run.models import apply_model_flags, from_pretrained, load_frozen, load_model
from rawloop.run.models import load_options as load_options
from rawloop.run.models import new_or_pretrained as new_or_pretrained
from rawloop.run.outputs import export_model, finish, restore_best, stop_run
from rawloop.run.plan import Plan, plan_run
from rawloop.run.sections import parse_sections
from rawloop.run.settings import flag, parse_settings
from rawloop.run.task_flags import parse_task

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
    "apply_model_flags",
    "ceilings",
    "choose_optimizer",
    "claim_folder",
    "clean_exit",
    "eval_batches",
    "export_model",
    "finish",
    "flag",
    "from_pretrained",
    "json_line",
    "load_frozen",
    "load_model",
    "load_named",
    "mean_losses",
    "name_from_changes",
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
