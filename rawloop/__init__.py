"""Explicit helpers for people who write their own PyTorch training loop."""

from rawloop.batches import mixed_rows, seed_step, step_batches, step_rows
from rawloop.checkpoint import load_checkpoint, save_checkpoint
from rawloop.distributed import any_rank, ddp_setup, replicate, shard, sync_gradients
from rawloop.errors import UsageError
from rawloop.factors import skip_weight_gradients
from rawloop.lomo import lomo_backward
from rawloop.lomo_rules import AdaLomo, Lomo
from rawloop.loss import vocab_loss
from rawloop.optim import clip_gradients, decay_param_groups, set_lr, warmup_schedule
from rawloop.precision import autocast_dtype
from rawloop.signals import watch_signals

__all__ = [
    "AdaLomo",
    "Lomo",
    "UsageError",
    "any_rank",
    "autocast_dtype",
    "clip_gradients",
    "ddp_setup",
    "decay_param_groups",
    "load_checkpoint",
    "lomo_backward",
    "mixed_rows",
    "replicate",
    "save_checkpoint",
    "seed_step",
    "set_lr",
    "shard",
    "skip_weight_gradients",
    "step_batches",
    "step_rows",
    "sync_gradients",
    "vocab_loss",
    "warmup_schedule",
    "watch_signals",
]
