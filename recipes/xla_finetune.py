"""Train any of the text tasks with torch_xla, for TPUs. Start it with python, once on each host.

python recipes/xla_finetune.py
python recipes/xla_finetune.py --task nsmc --fsdp
python recipes/xla_finetune.py --task causal_lm --model_name_or_path openai-community/gpt2 --data_path chats.jsonl
"""

import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

import rawloop as rl
from rawloop import run
from rawloop.batches import Batch
from rawloop.data.cache import Rows
from rawloop.distributed import repeated_blocks
from rawloop.run import flag
from rawloop.text import (
    classify,
    continue_prompts,
    director,
    labels_of,
    lm_data,
    sample_replies,
    sample_steered,
    tagging,
)
from rawloop.text.buckets import choose_buckets, cut_into_buckets, pad_rows, padded_logits, padded_logits_and_states
from rawloop.text.steering import HEAD_NAME, continue_steered, director_head
from rawloop.xla import allocate_state, move_keeping_ties, step_if, stop_fusion_between_blocks, xla_setup

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # or the compiler warns at each program that GSPMD is old
with suppress(ImportError):  # xla_setup says what to install, and --help works without it
    import torch_xla
    import torch_xla.backends
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as xla_metrics
    import torch_xla.distributed.spmd as xs
    from torch_xla.utils.checkpoint import checkpoint

# For each objective, the module with its data and metrics, and its own flags.
TASKS: dict[str, Any] = {"classify": classify, "tag_tokens": tagging, "causal_lm": lm_data, "director": director}
FLAGS: dict[str, tuple[type, ...]] = {
    "classify": (classify.ClassifyFlags,),
    "tag_tokens": (tagging.TaggingFlags,),
    "causal_lm": (run.SampleFlags, lm_data.LanguageDataFlags, run.TrainingFlags),
    "director": (director.DirectorFlags,),
}
MODELS = {"classify": AutoModelForSequenceClassification, "tag_tokens": AutoModelForTokenClassification}


@dataclass
class XlaFlags(run.ScheduleFlags, run.MixFlags):
    task: str | None = flag(None, "A preset's name, or an objective. It decides which other flags there are.")
    objective: Literal["classify", "tag_tokens", "causal_lm", "director"] = flag("classify", "As a preset names it.")
    length_buckets: tuple[int, ...] = flag((), "Lengths to pad to; each is compiled once. By default 16, 32, 64, ...")
    optim: Literal["adamw", "sgd"] = flag("adamw", "The optimizer.", fixed=True)
    mixed_precision: Literal["auto", "no", "bf16"] = flag("auto", "auto is bf16 on a TPU, else fp32.", fixed=True)
    dataloader_num_workers: int = flag(1, "Threads that prepare the coming steps and send them to the devices.", low=0)
    torch_compile: bool = flag(False, "")
    activation_offloading: bool = flag(False, "")
    ddp_timeout: float = flag(1800.0, "")


if TYPE_CHECKING:  # the real class has only the groups of the objective that is chosen

    class Args(XlaFlags, classify.ClassifyFlags, director.DirectorFlags): ...  # type: ignore[misc]


def parse_args(argv: list[str]) -> "Args":
    args = run.parse_task(XlaFlags, FLAGS, argv)
    run.refuse_unused(args, "under XLA", "torch_compile", "ddp_timeout", "recompute_share", "peak_tflops")
    run.refuse_unused(args, "under XLA", "activation_offloading")
    return args


class LabelLoss(nn.Module):
    """A classifier's or a tagger's summed loss (in evaluation, each row's) and logits. No shape depends on the data."""

    class_weights: Tensor

    def __init__(self, model: Any, class_weights: Sequence[float], *, by_token: bool) -> None:
        super().__init__()
        self.model, self.labels = model, "token" if by_token else "row"
        self.weights_on_host = torch.tensor(class_weights or [1.0] * model.config.num_labels)
        self.register_buffer("class_weights", self.weights_on_host.clone())

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, labels = padded_logits(self.model, batch), batch["labels"].flatten()
        losses = F.cross_entropy(logits.flatten(0, -2), labels, weight=self.class_weights, reduction="none")
        return losses.sum() if self.training else losses.view(len(logits), -1).sum(1), logits.detach()

    def divisor(self, data: Rows, rows: Sequence[int]) -> float:
        return self.weights_on_host[labels_of(data, rows)].double().sum().item()


class LanguageLoss(nn.Module):
    """A language model's summed loss, and each row's part of it. Given a `class_head`, DIRECTOR's terms follow."""

    def __init__(self, model: Any, class_head: nn.Linear | None = None, gamma: float = 0.0) -> None:
        super().__init__()
        self.model, self.labels, self.class_head, self.gamma = model, "next", class_head, gamma

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        (logits, hidden), labels = padded_logits_and_states(self.model, batch), batch["labels"]
        language = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        terms = [language]
        if self.class_head is not None:
            logits = self.class_head(hidden).float()
            at_target, classes = logits.gather(2, labels.clamp(min=0)[..., None])[..., 0], batch["class"].float()
            class_loss = F.binary_cross_entropy_with_logits(at_target, classes.expand_as(labels), reduction="none")
            # Tokens that did not occur are pulled toward "no opinion".
            others = (logits.sigmoid() - 0.5).square().sum(2) - (at_target.sigmoid() - 0.5).square()
            norm_loss = others / (logits.shape[2] - 1)
            terms = [language + self.gamma * class_loss + norm_loss, language, class_loss, norm_loss]
        by_row = (torch.stack(terms, dim=2) * (labels >= 0)[..., None]).sum(1)
        return by_row[:, 0].sum(), by_row.detach()

    def divisor(self, data: Rows, rows: Sequence[int]) -> float:
        return sum(int(data["targets"][row][0]) for row in rows)


def build_loss(args: "Args", model: Any) -> tuple[Any, dict[str, Any]]:
    """Return the module that computes the model's loss, and what is saved beside the model."""
    if args.objective in ("classify", "tag_tokens"):
        return LabelLoss(model, args.class_weights, by_token=args.objective == "tag_tokens"), {}
    if args.objective == "causal_lm":
        return LanguageLoss(model), {}
    head, _ = director_head(model.requires_grad_(not args.director_frozen), args.model_name_or_path)
    return LanguageLoss(model, head, args.director_gamma_train), {HEAD_NAME: head}


def split_over_devices(tensor: Tensor) -> None:
    if tensor.ndim:
        xs.mark_sharding(tensor, xs.get_global_mesh(), ("data", *[None] * (tensor.ndim - 1)))


def shard_blocks(net: nn.Module) -> None:
    """Shard every weight, and have the compiler gather them block by block while the rows stay where they are."""
    for weight in net.parameters():
        split_over_devices(weight)
    for block in repeated_blocks(net):
        block.register_forward_hook(lambda _, inputs, out: split_over_devices(out[0] if type(out) is tuple else out))
        xs.apply_backward_optimization_barrier(block)  # or it would keep the gathered weights for the backward pass


def send_rows(net: Any, data: Rows, rows: list[int], shape: tuple[int, int]) -> Batch:
    """Return a batch whose rows are spread over all devices. Each host pads and sends only its own."""
    host, hosts = rl.rank_and_world()
    height = shape[0] // hosts
    mine = rows[host * height : (host + 1) * height]
    batch = pad_rows(data, mine, (height, shape[1]), net.model.config, labels=net.labels)
    by_rows = xs.ShardingSpec(xs.get_global_mesh(), ("data", None), minibatch=True)
    return xm.send_cpu_data_to_device(batch, torch_xla.device(), by_rows)


@torch.no_grad()
def evaluate(
    net: Any, valid: Rows, args: "Args", config: Any, buckets: list[int], dtype: torch.dtype
) -> tuple[Any, Any]:
    """Return the metrics, and the predictions in input order. Every host must call it."""
    cut = {"buckets": buckets, "max_rows": args.per_device_eval_batch_size, "devices": xs.get_global_mesh().size()}
    losses: dict[int, float] = {}
    by_row: dict[int, Tensor] = {}
    net.eval()
    for rows, shape in cut_into_buckets(range(len(valid)), valid["input_ids"].lengths(), **cut):
        with torch.autocast("xla", torch.bfloat16, enabled=dtype != torch.float32):
            loss, output = net(send_rows(net, valid, rows, shape))
        torch_xla.sync()
        losses.update(zip(rows, loss.cpu().view(-1).tolist(), strict=False))  # only a LabelLoss's are used
        by_row.update(zip(rows, output.cpu(), strict=False))  # fillers come last, and are left out
    net.train()

    outputs = [by_row[row] for row in range(len(valid))]
    if args.objective == "causal_lm":
        return lm_data.score(torch.cat(outputs).tolist(), valid["targets"].scalars().tolist())
    if args.objective == "director":
        return director.score(torch.stack(outputs).tolist(), valid["targets"].scalars().tolist())
    if args.objective == "classify":
        metrics, predictions = classify.score(valid, torch.stack(outputs).softmax(-1).tolist(), config)
    else:
        labelled = zip(outputs, valid["labels"], strict=True)
        classes = [logits[: len(labels)][labels >= 0].argmax(-1).tolist() for logits, labels in labelled]
        metrics, predictions = tagging.score(valid, classes, config)
    counts = [net.divisor(valid, [row]) for row in range(len(valid))]
    return run.mean_losses(valid, [losses[row] for row in range(len(valid))], counts) | metrics, predictions


def main(args: "Args") -> None:
    mesh, device = xla_setup()
    (host, _), devices = rl.rank_and_world(), int(mesh.size())
    on_tpu = torch_xla.runtime.device_type() == "TPU"
    half = args.mixed_precision == "bf16" or (args.mixed_precision == "auto" and on_tpu)
    dtype = torch.bfloat16 if half else torch.float32
    if on_tpu and not half:  # a TPU would otherwise round the inputs of fp32 products to bf16
        torch_xla.backends.set_mat_mul_precision("high" if args.allow_tf32 else "highest")
    task = TASKS[args.objective]
    train, valid, tokenizer, config = task.load_data(args)
    data, labelling = train or valid, task in (classify, tagging)
    if args.preview:
        preview: Callable[..., None] = partial(task.preview, config=config) if labelling else lm_data.preview
        return preview(data, tokenizer)
    judge = task is director and args.director_eval_classifier and director.load_judge(args.director_eval_classifier)
    buckets = choose_buckets(args.length_buckets, [train, valid], run.positions_of(config))
    rl.say(f"{devices} x XLA {torch_xla.runtime.device_type()}, {dtype}, rows padded to {', '.join(map(str, buckets))}")
    metric_names = task.metric_names(config) if labelling else task.METRICS
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=metric_names, world=devices)
    run.refuse_router_loss(config, plan)

    auto_class = MODELS.get(args.objective, AutoModelForCausalLM)
    model = run.load_model(auto_class, args, plan, config, tokenizer, device, dtype, weights_dtype=torch.float32)
    net, beside = build_loss(args, model)
    model.set_attn_implementation("eager")  # the default reads its mask back to the host, and fails under autocast
    if args.gradient_checkpointing:  # torch's own would be optimised away, and would not repeat XLA's dropout
        model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=checkpoint)
    move_keeping_ties(net, device)
    if torch_xla.runtime.device_type() == "CPU":
        stop_fusion_between_blocks(net, device)
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(net, args.weight_decay), model)
    log = run.Log(args, plan)
    state: dict[str, Any] = {"scaler": torch.amp.GradScaler(enabled=False), "log": log}  # as under torchrun
    run.resume(plan, model, optimizer, state, beside=beside)
    if args.fsdp:
        shard_blocks(net)
    # Traced but never run. It shows which weights get a gradient, so that every step can start from the same tensors.
    net(send_rows(net, data, [], (devices, buckets[0])))[0].backward()
    for tensor in allocate_state(optimizer):
        if args.fsdp:
            split_over_devices(tensor)
    torch_xla.sync()

    lengths = data["input_ids"].lengths()

    def prepare(step: int) -> tuple[int, float, Tensor, list[tuple[list[int], Batch]]]:
        rows = plan.rows_at(step)
        pieces = cut_into_buckets(
            rows, lengths, buckets=buckets, max_rows=args.per_device_train_batch_size, devices=devices
        )
        lr = rl.warmup_schedule(step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, **args.schedule())
        # Sent as data: a plain number that is 0 or 1 becomes part of the program, which is then compiled again.
        lr_and_targets = torch.tensor([lr, net.divisor(data, rows)], dtype=torch.float32)
        batches = [(piece, send_rows(net, data, piece, shape)) for piece, shape in pieces]
        return step, lr, lr_and_targets, batches

    validate = partial(evaluate, net, valid, args, config, buckets, dtype)
    stop_requested = rl.watch_signals()
    unread: list[tuple[int, float, Tensor, list[tuple[list[int], dict[str, Tensor]]]]] = []
    if plan.eval_first:
        log.evaluation(0, *validate())

    steps = rl.prefetch(prepare, range(plan.start, plan.total), args.dataloader_num_workers)
    for step, lr, lr_and_targets, micro_batches in steps:
        rl.seed_step(args.seed, step)
        torch_xla.manual_seed(torch.initial_seed())
        lr_and_targets = lr_and_targets.to(device)
        losses = []
        for rows, batch in micro_batches:
            with torch.autocast("xla", torch.bfloat16, enabled=dtype != torch.float32):
                loss, output = net(batch)
            (loss / lr_and_targets[1]).backward()  # one program on all devices: the compiler adds up their gradients
            terms = dict(zip(director.TERMS, output.sum(0)[1:], strict=True)) if task is director else {}
            losses.append((rows, {"loss": loss.detach(), **terms}))
            del loss, output
            torch_xla.sync()  # one program for each bucket, and one for the update, whatever a step is made of

        norm = rl.clip_gradients(net.parameters(), args.max_grad_norm)
        step_if(norm.isfinite(), optimizer, lr_and_targets[0])
        torch_xla.sync()
        done = step + 1
        unread.append((done, lr, norm, losses))

        (signalled,) = rl.any_rank(stop_requested())  # between hosts; the devices are not asked
        stop = signalled or plan.stops_at(done)
        saving = stop or plan.saves_at(done)
        while unread and (saving or plan.logs_at(done) or plan.evaluates_at(done)):  # the only host reads
            at, lr, norm, losses = unread.pop(0)
            for rows, sums in losses:
                on_host: Any = {name: value.cpu() for name, value in sums.items()}
                if host == 0:  # these are already sums over all hosts
                    log.add(**on_host, targets=net.divisor(data, rows), rows=len(rows), micro_batches=devices)
            broken = not math.isfinite(grad_norm := norm.item())
            if broken or plan.logs_at(at):
                # There is no such metric if every program came from a cache.
                compiles, nanoseconds, _ = xla_metrics.metric_data("CompileTime") or (0, 0, ())
                compiling = {"compiles": compiles, "compile_seconds": nanoseconds / 1e9}
                log.training(at, learning_rate=lr, grad_norm=grad_norm, skipped=broken, **compiling)
            if problem := log.record_step(at, grad_norm, skipped=broken):
                raise rl.UsageError(problem)  # too many skips in a row, or still no gradient
        if plan.evaluates_at(done):
            log.evaluation(done, *validate())
        if saving:
            run.save(plan, done, model, optimizer, state, tokenizer, beside=beside)
        if stop:
            raise run.stop_run(plan, done, signalled=signalled, log=log)

    went_back = run.restore_best(plan, model, beside=beside)
    run.export_model(plan, model, tokenizer, beside=beside)
    if went_back or plan.eval_last:
        log.evaluation(plan.total, *validate())
    if valid and args.do_eval and not labelling and args.num_samples:
        # Every generated token is a new shape, so samples are drawn once, on the host.
        net.zero_grad()
        move_keeping_ties(net, torch.device("cpu"))
        for block in repeated_blocks(net):
            block._forward_hooks.clear()
        net.eval()
        if task is director:
            generate = partial(continue_steered, model, net.class_head, gamma=args.director_gamma_generate)
            log.samples(plan.total, sample_steered(generate, judge or None, tokenizer, **args.sampling()))
        else:
            generate, stops = partial(continue_prompts, model), model.generation_config.eos_token_id
            log.samples(plan.total, sample_replies(generate, valid, tokenizer, stops=stops, **args.sampling()))
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(parse_args(sys.argv[1:]))
