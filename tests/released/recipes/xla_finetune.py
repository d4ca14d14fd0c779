"""Train any of the text tasks with torch_xla, for TPUs. Start it with python, once on each host.

python recipes/xla_finetune.py
python recipes/xla_finetune.py --task nsmc --fsdp
python recipes/xla_finetune.py --task causal_lm --model_name_or_path openai-community/gpt2 --data_path chats.jsonl
"""

import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from rawloop import (
    any_rank,
    clip_gradients,
    decay_param_groups,
    load_checkpoint,
    save_checkpoint,
    seed_step,
    step_rows,
    warmup_schedule,
    watch_signals,
)
from rawloop.batches import Batch, ahead
from rawloop.data.cache import Rows
from rawloop.distributed import rank_and_world, repeated_blocks
from rawloop.errors import say
from rawloop.loss import IGNORE
from rawloop.precision import count_skip
from rawloop.run.flags import SampleFlags, TrainingFlags, refuse_unused
from rawloop.run.log import Log
from rawloop.run.models import apply_model_flags, build_optimizer, new_or_pretrained, positions_of
from rawloop.run.objectives import parse_task
from rawloop.run.outputs import clean_exit, export_model, finish_run, restore_best, stop_run
from rawloop.run.plan import best_score, due, plan_run
from rawloop.run.settings import flag
from rawloop.tasks import classify, director, lm_data, tagging
from rawloop.tasks.buckets import choose_buckets, cut_into_buckets
from rawloop.tasks.causal_lm import CausalLoss, load_language_model
from rawloop.tasks.labelling import LabelLoss
from rawloop.tasks.sampling import sample_replies, sample_steered
from rawloop.tasks.steering import HEAD_NAME, director_head
from rawloop.xla import allocate_state, move_keeping_ties, step_if, stop_fusion_between_blocks, xla_setup

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # or the compiler warns at each program that GSPMD is old
with suppress(ImportError):  # xla_setup says what to install, and --help works without it
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as xla_metrics
    import torch_xla.distributed.spmd as xs
    from torch_xla.utils.checkpoint import checkpoint

# For each objective, the module with its data and metrics, and its own flags.
TASKS: dict[str, Any] = {"classify": classify, "tag_tokens": tagging, "causal_lm": lm_data, "director": director}
FLAGS: dict[str, tuple[type, ...]] = {
    "classify": (classify.ClassifyFlags,),
    "tag_tokens": (tagging.TaggingFlags,),
    "causal_lm": (SampleFlags, lm_data.LanguageDataFlags, TrainingFlags),
    "director": (director.DirectorFlags,),
}


@dataclass
class XlaFlags:
    task: str | None = flag(None, "A preset's name, or an objective. It decides which other flags there are.")
    objective: Literal["classify", "tag_tokens", "causal_lm", "director"] = flag("classify", "As a preset names it.")
    length_buckets: tuple[int, ...] = flag((), "Lengths to pad to; each is compiled once. By default 16, 32, 64, ...")
    optim: Literal["adamw", "sgd"] = flag("adamw", "The optimizer.", fixed=True)
    mixed_precision: Literal["auto", "no", "bf16"] = flag("auto", "auto is bf16 on a TPU, else fp32.", fixed=True)
    dataloader_num_workers: int = flag(1, "Threads that prepare the coming steps and send them to the devices.", low=0)
    torch_compile: bool = flag(False, "")
    ddp_timeout: float = flag(1800.0, "")


def parse_args(argv: list[str]) -> Any:
    args = parse_task(XlaFlags, FLAGS, argv)
    refuse_unused(args, "under XLA", "torch_compile", "ddp_timeout")
    return args


def build_loss(args: Any, config: Any, tokenizer: Any, resuming: bool) -> tuple[Any, Any, dict[str, Any]]:
    """Return the module that computes the loss, the model in it, and what is saved beside the model."""
    if args.objective in ("classify", "tag_tokens"):
        kind = AutoModelForSequenceClassification if args.objective == "classify" else AutoModelForTokenClassification
        model = new_or_pretrained(kind, args, config, has_checkpoint=resuming)
        return LabelLoss(model, args.class_weights), model, {}
    model = load_language_model(args, config, tokenizer)
    if args.objective == "causal_lm":
        return CausalLoss(model), model, {}
    head, _ = director_head(model, args.model_name_or_path)
    summed_loss = director.DirectorLoss(model, head, gamma=args.director_gamma_train, frozen=args.director_frozen)
    return summed_loss, model, {HEAD_NAME: head}


def split_over_devices(tensor: Tensor) -> None:
    if tensor.ndim:
        xs.mark_sharding(tensor, xs.get_global_mesh(), ("data", *[None] * (tensor.ndim - 1)))


def shard_blocks(net: torch.nn.Module) -> None:
    """Shard every weight, and have the compiler gather them block by block while the rows stay where they are."""
    for weight in net.parameters():
        split_over_devices(weight)
    for block in repeated_blocks(net):
        block.register_forward_hook(lambda _, inputs, out: split_over_devices(out[0] if type(out) is tuple else out))
        xs.apply_backward_optimization_barrier(block)  # or it would keep the gathered weights for the backward pass


def send_rows(net: Any, data: Rows, rows: list[int], shape: tuple[int, int]) -> Batch:
    """Return a batch whose rows are spread over all devices. Each host pads and sends only its own."""
    host, hosts = rank_and_world()
    height = shape[0] // hosts
    batch = net.collate_padded(data, rows[host * height : (host + 1) * height], (height, shape[1]))
    by_rows = xs.ShardingSpec(xs.get_global_mesh(), ("data", None), minibatch=True)
    return xm.send_cpu_data_to_device(batch, torch_xla.device(), by_rows)


@torch.no_grad()
def evaluate(
    net: Any, valid: Rows, args: Any, config: Any, buckets: list[int], dtype: torch.dtype
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics, and the predictions in input order. Every host must call it."""
    cut = {"buckets": buckets, "max_rows": args.per_device_eval_batch_size, "devices": xs.get_global_mesh().size()}
    total = 0.0
    by_row: dict[int, Tensor] = {}
    net.eval()
    for rows, shape in cut_into_buckets(range(len(valid)), valid["input_ids"].lengths(), **cut):
        with torch.autocast("xla", torch.bfloat16, enabled=dtype != torch.float32):
            loss, output = net.padded(send_rows(net, valid, rows, shape))
        torch_xla.sync()
        total += loss.item()
        by_row.update(zip(rows, output.cpu(), strict=False))  # fillers come last, and are left out
    net.train()

    outputs = [by_row[row] for row in range(len(valid))]
    if args.objective == "causal_lm":
        return lm_data.score(torch.stack(outputs).tolist(), valid["targets"].scalars().tolist())
    if args.objective == "director":
        return net.score(torch.stack(outputs).tolist(), valid)
    if args.objective == "classify":
        metrics, predictions = classify.score(valid, torch.stack(outputs).softmax(-1).tolist(), config)
    else:
        labelled = zip(outputs, valid["labels"], strict=True)
        classes = [logits[: len(labels)][labels != IGNORE].argmax(-1).tolist() for logits, labels in labelled]
        metrics, predictions = tagging.score(valid, classes, config)
    return {"eval_loss": total / net.weight(valid, range(len(valid))), **metrics}, predictions


def main(args: Any) -> None:
    mesh, device = xla_setup()
    (host, _), devices = rank_and_world(), int(mesh.size())
    on_tpu = torch_xla.runtime.device_type() == "TPU"
    half = args.mixed_precision == "bf16" or (args.mixed_precision == "auto" and on_tpu)
    dtype = torch.bfloat16 if half else torch.float32
    task = TASKS[args.objective]
    train, valid, tokenizer, config = task.load_data(args)
    data, labelling = train or valid, task in (classify, tagging)
    if args.preview:
        preview: Callable[..., None] = partial(task.preview, config=config) if labelling else lm_data.preview
        return preview(data, tokenizer)
    judge = task is director and args.director_eval_classifier and director.load_judge(args.director_eval_classifier)
    buckets = choose_buckets(args.length_buckets, [train, valid], positions_of(config))
    say(f"{devices} x XLA {torch_xla.runtime.device_type()}, {dtype}, rows padded to {', '.join(map(str, buckets))}")
    metric_names = classify.metric_names(config) if task is classify else task.METRICS
    plan = plan_run(args, __file__, train=train, valid=valid, metrics=metric_names, world=devices)

    torch.manual_seed(args.seed)  # every host must build the same weights
    net, model, beside = build_loss(args, config, tokenizer, bool(plan.checkpoint))
    model.set_attn_implementation("eager")  # the default reads its mask back to the host, and fails under autocast
    apply_model_flags(model, args)
    if args.gradient_checkpointing:  # torch's own would be optimised away, and would not repeat XLA's dropout
        model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=checkpoint)
    move_keeping_ties(net, device)
    if torch_xla.runtime.device_type() == "CPU":
        stop_fusion_between_blocks(net, device)
    optimizer = build_optimizer(decay_param_groups(net, args.weight_decay), args)
    log = Log(args, plan)
    state: dict[str, Any] = {"scaler": torch.amp.GradScaler(enabled=False), "log": log}  # as under torchrun
    if plan.checkpoint and args.do_train:
        load_checkpoint(plan.checkpoint, model, optimizer, beside=beside, state=state)
    elif plan.checkpoint:
        load_checkpoint(plan.checkpoint, model, beside=beside)
    if args.fsdp:
        shard_blocks(net)
    # Traced but never run. It shows which weights get a gradient, so that every step can start from the same tensors.
    net.padded(send_rows(net, data, [], (devices, buckets[0])))[0].backward()
    for tensor in allocate_state(optimizer):
        if args.fsdp:
            split_over_devices(tensor)
    torch_xla.sync()

    lengths = data["input_ids"].lengths()

    def prepare(step: int) -> tuple[int, float, Tensor, list[tuple[list[int], Batch]]]:
        rows = step_rows(step, size=len(data), batch_size=plan.batch_size, seed=args.seed)
        pieces = cut_into_buckets(
            rows, lengths, buckets=buckets, max_rows=args.per_device_train_batch_size, devices=devices
        )
        lr = warmup_schedule(
            step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, kind=args.lr_scheduler_type
        )
        # Sent as data: a plain number that is 0 or 1 becomes part of the program, which is then compiled again.
        lr_and_targets = torch.tensor([lr, net.weight(data, rows)], dtype=torch.float32)
        batches = [(piece, send_rows(net, data, piece, shape)) for piece, shape in pieces]
        return step, lr, lr_and_targets, batches

    stop_requested = watch_signals()
    skipped = 0
    unread: list[tuple[int, float, Tensor, list[tuple[list[int], dict[str, Tensor]]]]] = []
    metrics: dict[str, float] = {}
    predictions: list[dict[str, Any]] = []

    steps = ahead(prepare, range(plan.start, plan.total), args.dataloader_num_workers)
    for step, lr, lr_and_targets, micro_batches in steps:
        seed_step(args.seed, step)
        torch_xla.manual_seed(torch.initial_seed())
        lr_and_targets = lr_and_targets.to(device)
        losses = []
        for rows, batch in micro_batches:
            with torch.autocast("xla", torch.bfloat16, enabled=dtype != torch.float32):
                loss, output = net.padded(batch)
            (loss / lr_and_targets[1]).backward()  # one program on all devices: the compiler adds up their gradients
            terms = dict(zip(director.TERMS, output.sum(0), strict=True)) if task is director else {}
            losses.append((rows, {"loss": loss.detach(), **terms}))
            del loss, output
            torch_xla.sync()  # one program for each bucket, and one for the update, whatever a step is made of

        norm = clip_gradients(net.parameters(), args.max_grad_norm)
        step_if(norm.isfinite(), optimizer, lr_and_targets[0])
        torch_xla.sync()
        done = step + 1
        unread.append((done, lr, norm, losses))

        log.advance()
        (signalled,) = any_rank(stop_requested())  # between hosts; the devices are not asked
        stop = signalled or (done == args.stop_after_step and done < plan.total)
        cadences = (args.logging_steps, plan.eval_every, plan.save_every)
        while unread and (stop or any(due(done, every, plan.total) for every in cadences)):  # the only host reads
            at, lr, norm, losses = unread.pop(0)
            for rows, sums in losses:
                sums = {name: value.cpu() for name, value in sums.items()}
                if host == 0:  # these are already sums over all hosts
                    log.add(**sums, targets=net.weight(data, rows), rows=len(rows), micro_batches=devices)
            broken = not math.isfinite(grad_norm := norm.item())
            if broken or due(at, args.logging_steps, plan.total):
                compiles, nanoseconds, _ = xla_metrics.metric_data("CompileTime")
                compiling = {"compiles": compiles, "compile_seconds": nanoseconds / 1e9}
                log.training(at, learning_rate=lr, grad_norm=grad_norm, skipped=broken, **compiling)
            skipped = count_skip(skipped, at, 1) if broken else 0
        metrics = {}
        if due(done, plan.eval_every, plan.total):
            metrics, predictions = evaluate(net, valid, args, config, buckets, dtype)
            log.evaluation(done, metrics)
        score = best_score(args, metrics)  # any checkpoint that has one may turn out to be the best
        if stop or score is not None or due(done, plan.save_every, plan.total):
            options = {"state": state, "tokenizer": tokenizer, "settings": plan.settings, "keep": args.save_total_limit}
            save_checkpoint(plan.output_dir, done, model, optimizer, beside=beside, score=score, **options)
        if stop:
            log.close()
            raise stop_run(plan, done, signalled=signalled)

    went_back = restore_best(plan, model, beside=beside)
    if args.do_train:
        export_model(plan, model, tokenizer, beside=beside)
    if valid and args.do_eval and (went_back or not metrics):
        metrics, predictions = evaluate(net, valid, args, config, buckets, dtype)
        log.evaluation(plan.total, metrics)
    if valid and args.do_eval and not labelling and args.num_samples:
        # Every generated token is a new shape, so samples are drawn once, on the host.
        net.zero_grad()
        move_keeping_ties(net, torch.device("cpu"))
        for block in repeated_blocks(net):
            block._forward_hooks.clear()
        if task is director:
            log.samples(plan.total, sample_steered(net, judge, tokenizer, args))
        else:
            log.samples(plan.total, sample_replies(net, valid, tokenizer, args))
    log.close()
    finish_run(plan, metrics, predictions)


if __name__ == "__main__":
    with clean_exit():
        main(parse_args(sys.argv[1:]))
