"""Train an encoder-decoder (mBART, T5, Marian, BART, ...) to translate, summarise or reply, or a new compact mBART.

torchrun recipes/mbart_translate.py
torchrun recipes/mbart_translate.py --config mbart50 --data_path pairs.csv
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import AutoModelForSeq2SeqLM

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.run import flag
from rawloop.text import hidden_and_router_loss, may_skip_weights, output_head, translation, use_row_attention


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, translation.TranslationFlags):
    label_smoothing_factor: float = flag(0.0, "Applied to the training loss only.", fixed=True, low=0, high=1)


class Loss(nn.Module):
    """One micro-batch's summed loss; in evaluation, each row's. Change what is trained here."""

    def __init__(self, model: Any, label_smoothing: float) -> None:
        super().__init__()
        self.model, self.head, self.label_smoothing = model, output_head(model), label_smoothing

    def forward(self, batch: rl.Packed) -> Tensor:
        # Evaluation reports the plain cross-entropy, which can be compared across smoothing factors.
        smoothing = self.label_smoothing if self.training else 0.0
        # [targets, width], only where there is a token to predict. Only a mixture of experts has a router loss.
        hidden, router_loss = hidden_and_router_loss(self.model, batch)

        def loss_of(logits: Tensor, part: slice) -> Tensor:  # gets a slice at a time, so logits never fill memory
            return F.cross_entropy(logits, batch.targets[part], reduction="none", label_smoothing=smoothing)

        if self.training:
            return rl.sum_over_logits(loss_of, hidden, self.head) + router_loss
        return rl.sum_by_row(rl.map_logits(loss_of, hidden, self.head), batch)

    def generate(self, sources: list[Any], **options: Any) -> Tensor:
        return translation.translate(self.model, sources, **options)


@torch.no_grad()
def evaluate(objective: Loss, valid: Rows, tokenizer: Any, args: Args, device: Any, dtype: Any) -> tuple[Any, Any]:
    """Return the metrics, and the predictions in input order. Every rank must call it."""
    objective.eval()
    pack = partial(translation.pack_pairs, valid, start_id=objective.model.generation_config.decoder_start_token_id)
    losses, outputs = dict[int, float](), dict[int, str]()
    for rows in run.eval_batches(args, valid["input_ids"].lengths()):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            losses.update(zip(rows, objective(pack(rows).to(device)).tolist(), strict=True))
            if args.predict_with_generate:
                sources = [valid["input_ids"][row] for row in rows]
                generated = objective.generate(sources, synced_gpus=args.fsdp and dist.get_world_size() > 1)
                outputs.update(zip(rows, tokenizer.batch_decode(generated, skip_special_tokens=True), strict=False))
    objective.train()

    metrics = run.mean_losses(valid, rl.gather_in_order(losses), valid["labels"].lengths().tolist())
    texts = [text.strip() for text in rl.gather_in_order(outputs)]
    if texts:
        metrics |= translation.text_metrics(texts, [*valid["target"]], args.tgt_lang)
        metrics |= translation.rouge(texts, [*valid["target"]]) if args.rouge else {}
    return metrics, [
        {"source": valid["source"][row], "reference": valid["target"][row], "prediction": text}
        for row, text in enumerate(texts)
    ]


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    train, valid, tokenizer, max_length = translation.load_data(args)
    data = train or valid
    if args.preview:
        return translation.preview(data, tokenizer)
    rl.say(f"{world} x {device.type}, {dtype}. First pair: {data['source'][0][:60]} -> {data['target'][0][:60]}")
    metric_names = ["eval_loss", *(translation.text_metric_names() if args.predict_with_generate else [])]
    metric_names += translation.ROUGE_METRICS * args.rouge
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=metric_names)

    config = translation.model_config(args, tokenizer, max_length)
    model = run.load_model(AutoModelForSeq2SeqLM, args, plan, config, tokenizer, device, dtype)
    translation.set_decoding(model, tokenizer, num_beams=args.num_beams, max_length=max_length)
    packed = use_row_attention(model)
    objective = Loss(model, args.label_smoothing_factor)
    if args.fsdp:
        net = rl.shard(objective, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(objective, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    register_fsdp_forward_method(net, "generate")  # FSDP gathers the weights only for the methods that it knows
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(objective, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan)
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)

    target_counts = data["labels"].lengths()
    collate = partial(translation.pack_pairs, data, start_id=model.generation_config.decoder_start_token_id)
    lengths = data["input_ids"].lengths() + target_counts
    batches = run.planned_batches(args, plan, lengths, collate, device, packed=packed)
    validate = partial(evaluate, objective, valid, tokenizer, args, device, dtype)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *validate())

    for step, rows, micro_batches in batches:
        rl.seed_step(args.seed, step, rank)
        targets = int(target_counts[rows].sum())  # over all ranks and micro-batches, so the cut cannot matter
        for batch in micro_batches:
            with rl.sync_gradients(net, batch is micro_batches[-1]):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = net(batch)
                scaler.scale(loss * world / targets).backward()  # ranks average their gradients; shares must add up
            log.add(loss, targets=len(batch.targets), rows=len(batch.rows), batch=batch)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(objective.parameters(), args.max_grad_norm)
        lr = rl.warmup_schedule(step, peak=args.learning_rate, warmup=plan.warmup, total=plan.total, **args.schedule())
        alarms = rl.stack_scalars(~norm.isfinite(), stop_requested())
        dist.all_reduce(alarms, dist.ReduceOp.MAX)  # every rank must skip, or stop, at the same step
        broken, signalled = alarms.bool().tolist()  # the step's only host read
        if not broken:
            rl.set_lr(optimizer, lr)
            optimizer.step()
        optimizer.zero_grad()

        done = step + 1
        if broken or plan.logs_at(done):
            log.training(done, learning_rate=lr, grad_norm=norm, skipped=broken)
        if problem := log.record_step(done, norm, skipped=broken, scaler=scaler):
            raise rl.UsageError(problem)  # too many skips in a row, or still no gradient
        scaler.update()
        if plan.evaluates_at(done):
            log.evaluation(done, *validate())
        stop = signalled or plan.stops_at(done)
        if stop or plan.saves_at(done):
            run.save(plan, done, model, optimizer, state, tokenizer)
        if stop:
            raise run.stop_run(plan, done, signalled=signalled, log=log)

    went_back = run.restore_best(plan, model)
    run.export_model(plan, model, tokenizer)
    if went_back or plan.eval_last:
        log.evaluation(plan.total, *validate())
    translation.show(log.latest[1])
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
