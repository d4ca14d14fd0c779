"""Fine-tune every weight of a causal language model with LOMO or AdaLomo, in little more memory than the weights.

torchrun recipes/lomo_finetune.py
torchrun recipes/lomo_finetune.py --config copa --model_name_or_path HuggingFaceTB/SmolLM2-135M
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.heap import tensors_off_the_heap
from rawloop.run import flag
from rawloop.text import choices, hidden_and_router_loss, lm_data, output_head, own_rows, use_row_attention

DEFAULT_RATES = {"lomo": 0.03, "adalomo": 5e-4}
DEFAULT_SCRATCH_RATES = {"lomo": 0.3, "adalomo": 0.02}
IN_RUN_NAME = {
    "optim": "",
    "learning_rate": "lr",
    "per_device_train_batch_size": "batch",
    "lr_scheduler_type": "",
    "warmup_steps": "warmup",
    "warmup_ratio": "warmup",
    "max_grad_norm": "norm",
    "clip_grad_value": "value",
    "clip_loss_value": "loss",
    "dtype": "",
}
ONE_FORWARD = (
    "LOMO updates during the backward pass and keeps no gradient, so it cannot accumulate. For a larger batch, raise "
    "--per_device_train_batch_size (with --gradient_checkpointing if memory is short), or add ranks."
)


@dataclass
class Args(run.LoraFlags, run.ScheduleFlags, run.MixFlags, choices.ChoiceFlags, own_rows.OwnDatasetFlags):
    objective: Literal["lomo_finetune"] = flag("lomo_finetune", "Lets a preset say which recipe it is for.")
    optim: Literal["lomo", "adalomo"] = flag(
        "lomo", "adalomo adapts each weight's step, with a little state.", fixed=True
    )
    dtype: Literal["fp32", "bf16", "fp16"] = flag(
        "fp32", "The weights' type; 16 bits are rounded stochastically.", fixed=True
    )
    learning_rate: float = flag(
        None, "The peak rate. By default 0.03 for lomo and 5e-4 for adalomo.", fixed=True, low=0
    )
    weight_decay: float = flag(0.0, "Applied to matrices, not to biases or norms.", fixed=True, low=0)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 for none, which is quicker.", fixed=True, low=0)
    clip_grad_value: float = flag(0.0, "Clamp each gradient entry to this size; 0 for none.", fixed=True, low=0)
    clip_loss_value: float = flag(0.0, "Cap each token's loss, so that outliers have no gradient.", fixed=True, low=0)
    lora_learning_rate: float = flag(5e-4, "With --lora_r: AdamW's peak rate for the adapters.", fixed=True, low=0)
    train_on_inputs: bool = flag(False, "Train on prompts as well as answers.", fixed=True)
    tag: str | None = flag(None, "Added to the run's name, which is otherwise made from the settings.")
    gradient_accumulation_steps: int = flag(1, "", low=1)

    def __post_init__(self) -> None:
        default_rate = (DEFAULT_RATES if self.model_name_or_path else DEFAULT_SCRATCH_RATES)[self.optim]
        if self.learning_rate is None:
            self.learning_rate = default_rate
        super().__post_init__()
        if self.gradient_accumulation_steps != 1:
            raise rl.UsageError(f"--gradient_accumulation_steps: {ONE_FORWARD}")
        run.refuse_unused(self, "with LOMO, which trains the base too", "load_in_4bit", "merge_adapter")
        if not self.lora_r:
            run.refuse_unused(self, "without --lora_r", "lora_learning_rate")
        data = self.dataset_config_name or Path(self.data_path or "").stem
        origins = [data, Path(self.model_name_or_path or "").name]
        name = self.run_name or run.name_from_changes(self, origins, IN_RUN_NAME, learning_rate=default_rate)
        self.run_name, self.tag = "-".join(filter(None, [name, self.tag])) or None, None


def load_data(args: Args) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer and the model's config."""
    train, valid, tokenizer, config = lm_data.load_data(args, choices.read_choices_or_examples, args.own_sources())
    if train and args.train_on_inputs:
        train = lm_data.train_on_everything(train)
    return train, valid, tokenizer, config


class Loss(nn.Module):
    """One batch's summed loss; in evaluation, each row's. Change what is trained here."""

    def __init__(self, model: Any, cap: float) -> None:
        super().__init__()
        self.model, self.head, self.cap = model, output_head(model), cap

    def forward(self, batch: rl.Packed) -> Tensor:
        # [targets, width], only where there is a token to predict. Only a mixture of experts has a router loss.
        hidden, router_loss = hidden_and_router_loss(self.model, batch)

        def loss_of(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, so logits never fill memory
            return F.cross_entropy(logits, batch.targets[part], reduction="none").clamp(max=self.cap)

        if self.training:
            return rl.sum_over_logits(loss_of, hidden, self.head) + router_loss
        return -rl.sum_by_row(rl.token_logprobs(hidden, self.head, batch.targets), batch)


@torch.no_grad()
def evaluate(objective: Loss, valid: Rows, args: Args, device: torch.device) -> tuple[Any, Any]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    pack = choices.pack_choices if choices.has_choices(valid) else rl.pack  # computes a question once for its answers
    outputs: dict[int, list[tuple[float, int]]] = {}
    objective.eval()
    for rows in run.eval_batches(args, valid["input_ids"].lengths()):
        batch = pack(valid, rows)
        counts = batch.target_rows.bincount(minlength=len(batch.rows)).tolist()
        for row, loss, count in zip(batch.rows, objective(batch.to(device)).tolist(), counts, strict=True):
            outputs.setdefault(row, []).append((loss, count))
    objective.train()
    sums, counts = map(list, zip(*chain.from_iterable(rl.gather_in_order(outputs)), strict=True))
    if choices.has_choices(valid):
        return choices.score(valid, sums, counts, per_token=args.length_normalization)
    return lm_data.score(sums, counts)


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype("no" if args.dtype == "fp32" else args.dtype, device)
    train, valid, tokenizer, config = load_data(args)
    data = train or valid
    if args.preview:
        return lm_data.preview(data, tokenizer)
    valid = choices.with_choice_tokens(valid, args, tokenizer, config)
    rl.say(f"{world} x {device.type}, {dtype} weights, {args.optim}")
    metric_names = ["eval_loss", "eval_accuracy" if choices.has_choices(valid) else "eval_perplexity"]
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=metric_names)
    if plan.batch_size > args.per_device_train_batch_size * world:
        raise rl.UsageError(f"A step of {plan.batch_size} rows does not fit in one forward on each rank. {ONE_FORWARD}")

    # Under FSDP the weights stay as they are stored, and so mapped from their file, until their block is sharded.
    loading: Any = {"weights_dtype": None if args.fsdp else dtype, "train_base": True}
    model = run.load_model(AutoModelForCausalLM, args, plan, config, tokenizer, device, dtype, **loading)
    use_row_attention(model)
    objective = Loss(model, cap=args.clip_loss_value or math.inf)
    if args.fsdp:
        # FSDP would hold the vocabulary matrices whole for the entire step anyway, and add buffers of their size.
        vocabulary = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
        with tensors_off_the_heap(device.type == "cpu"):
            rl.shard(objective, device, dtype=dtype, keep_whole=vocabulary)
    else:
        objective.to(device)  # no DDP: its buckets are a full set of gradients. lomo_backward reduces each in turn.
    for_adamw = dict.fromkeys(weight for name, weight in model.named_parameters() if "lora_" in name)
    adamw = torch.optim.AdamW([*for_adamw], args.lora_learning_rate, weight_decay=0.0) if for_adamw else None
    groups = rl.decay_param_groups(objective, args.weight_decay)
    groups = [group | {"params": [w for w in group["params"] if w not in for_adamw]} for group in groups]
    optimizer = (rl.AdaLomo if args.optim == "adalomo" else rl.Lomo)(groups, lr=args.learning_rate, seed=args.seed)
    optimizers = [optimizer, adamw] if adamw else [optimizer]
    log = run.Log(args, plan, model=model)
    state: dict[str, Any] = {"log": log}
    run.resume(plan, model, optimizers, state)

    lengths, target_counts = data["input_ids"].lengths(), data["targets"].scalars()
    batches = run.planned_batches(args, plan, lengths, partial(rl.pack, data), device, packed=True)  # never cut
    validate = partial(evaluate, objective, valid, args, device)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *validate())

    for step, rows, (batch,) in batches:
        rl.seed_step(args.seed, step, rank)
        targets = target_counts[rows].sum().item()  # over all ranks, so their number cannot matter
        rate_at = partial(rl.warmup_schedule, step, warmup=plan.warmup, total=plan.total, **args.schedule())
        rl.set_lr(optimizer, lr := rate_at(peak=args.learning_rate))
        done, loss_scale = step + 1, optimizer.loss_scale
        measure = plan.logs_at(done) or not log.has_learnt  # without clipping, the norm costs extra
        with rl.skip_weight_gradients(model):
            with tensors_off_the_heap(device.type == "cpu" and args.gradient_checkpointing):
                loss = objective(batch)
            clipping = {"max_norm": args.max_grad_norm, "clip_value": args.clip_grad_value}
            # Backward and update in one. Ranks average their gradients, so the shares must add up.
            with tensors_off_the_heap(device.type == "cpu" and args.fsdp):
                norm = rl.lomo_backward(loss * world / targets, optimizer, measure=measure, beside=adamw, **clipping)
        broken = norm is not None and not math.isfinite(norm)
        if adamw and not broken:
            rl.set_lr(adamw, rate_at(peak=args.lora_learning_rate))
            adamw.step()
            adamw.zero_grad()
        alarms = rl.stack_scalars(stop_requested())
        dist.all_reduce(alarms, dist.ReduceOp.MAX)  # every rank must stop at the same step
        (signalled,) = alarms.bool().tolist()

        log.add(loss, targets=len(batch.targets), rows=len(batch.rows), batch=batch)
        if norm is not None and (broken or plan.logs_at(done)):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
        if problem := log.record_step(done, norm, skipped=broken, loss_scale=loss_scale):
            raise rl.UsageError(problem)  # too many skips in a row, or still no gradient
        if plan.evaluates_at(done):
            log.evaluation(done, *validate())
        stop = signalled or plan.stops_at(done)
        if stop or plan.saves_at(done):
            run.save(plan, done, model, optimizers, state, tokenizer)
        if stop:
            raise run.stop_run(plan, done, signalled=signalled, log=log)

    went_back = run.restore_best(plan, model)
    run.export_model(plan, model, tokenizer)
    if went_back or plan.eval_last:
        log.evaluation(plan.total, *validate())
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
