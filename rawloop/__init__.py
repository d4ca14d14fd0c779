"""Explicit helpers for people who write their own PyTorch training loop."""

from rawloop.batches import mixed_rows, prefetch, seed_step, step_batches, step_rows
from rawloop.checkpoint.loading import load_checkpoint
from rawloop.checkpoint.saving import save_checkpoint
from rawloop.checkpoint.writer import wait_for_save
from rawloop.cutting import cut_step, eval_rows
from rawloop.distributed import (
    any_rank,
    ddp_setup,
    gather_in_order,
    rank_and_world,
    stack_scalars,
    sum_over_ranks,
)
from rawloop.errors import UsageError, say
from rawloop.lomo.backward import lomo_backward
from rawloop.lomo.factors import skip_weight_gradients
from rawloop.lomo.rules import AdaLomo, Lomo
from rawloop.loss import map_logits, sum_over_logits, token_logprobs, vocab_loss
from rawloop.muon_and_8bit import MuonWithAdamW, adamw_8bit
from rawloop.optim import clip_gradients, decay_param_groups, set_lr, warmup_schedule
from rawloop.packing import Packed, pack, pack_continuations, sum_by_row, to_device
from rawloop.parallel import replicate, shard, sync_gradients
from rawloop.precision import autocast_dtype
from rawloop.signals import watch_signals
from rawloop.version import __version__ as __version__

__all__ = [
    "AdaLomo",
    "Lomo",
    "MuonWithAdamW",
    "Packed",
    "UsageError",
    "adamw_8bit",
    "any_rank",
    "autocast_dtype",
    "clip_gradients",
    "cut_step",
    "ddp_setup",
    "decay_param_groups",
    "eval_rows",
    "gather_in_order",
    "load_checkpoint",
    "lomo_backward",
    "map_logits",
    "mixed_rows",
    "pack",
    "pack_continuations",
    "prefetch",
    "rank_and_world",
    "replicate",
    "save_checkpoint",
    "say",
    "seed_step",
    "set_lr",
    "shard",
    "skip_weight_gradients",
    "stack_scalars",
    "step_batches",
    "step_rows",
    "sum_by_row",
    "sum_over_logits",
    "sum_over_ranks",
    "sync_gradients",
    "to_device",
    "token_logprobs",
    "vocab_loss",
    "wait_for_save",
    "warmup_schedule",
    "watch_signals",
]
