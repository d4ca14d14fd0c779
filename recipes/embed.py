"""Train an embedding model for search, on queries with the documents that answer them.

torchrun recipes/embed.py
torchrun recipes/embed.py --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --data_path pairs.jsonl
"""

import json
import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

import rawloop as rl
from rawloop import run
from rawloop.data.cache import Rows
from rawloop.data.columns import Column
from rawloop.data.fields import fields_of
from rawloop.data.prepare import as_list, as_text, converted_rows
from rawloop.run import flag
from rawloop.run.datasets import datasets_of, mix_splits
from rawloop.run.tokenizer import config_and_tokenizer
from rawloop.samples import zh_en
from rawloop.text import embedding, hidden_states, may_skip_weights, pack_labelled, use_row_attention

METRICS = ("eval_loss", "eval_recall_at_1", "eval_recall_at_10", "eval_mrr")


@dataclass
class Args(run.LoraFlags, run.LoopFlags, run.BatchFlags, run.TrainingFlags):
    anchor_column: str | None = flag(None, "The query: a name, or a number counted from 0. By default anchor or query.")
    positive_column: str | None = flag(None, "The document that answers it. By default positive.")
    negative_columns: tuple[str, ...] = flag((), "Those that do not. By default negative, negatives, negative_1, ...")
    scale: float = flag(20.0, "Multiplies the cosines before the softmax.", fixed=True, low=1e-9)
    per_device_train_batch_size: int = flag(32, "The most rows in one forward, each with all its texts.", low=1)


def sample() -> list[list[str]]:
    """Return Chinese queries for English sentences. Without spaces, a new tokenizer would learn each query whole."""
    return [[" ".join(chinese), english] for chinese, english in zh_en.pairs()]


def read_rows(args: Args, source: Any) -> Rows:
    """Return rows whose `texts` are a JSON list: the query, its positive, and any negatives."""
    columns = {"anchor": Column("anchor_column", args.anchor_column, ("anchor", "query"))}
    columns["positive"] = Column("positive_column", args.positive_column, ("positive",))
    usual = [name for name in fields_of(source).names if re.fullmatch(r"negative(s|[ _]\d+)?", name.strip(), re.I)]
    for name in args.negative_columns or usual:
        columns[f"field {name.strip().lower()}"] = Column("negative_columns", name, optional=not args.negative_columns)

    def convert(record: dict[str, Any], where: str) -> dict[str, str] | str:
        pair = [as_text(record.pop(name), name, where) for name in ("anchor", "positive")]
        negatives: list[str] = []
        for name, value in record.items():
            values = as_list(value, name, where) if isinstance(value, list) or name == "field negatives" else [value]
            negatives += filter(None, (as_text(one, name, where) for one in values))
        return {"texts": json.dumps(pair + negatives, ensure_ascii=False)} if all(pair) else "dropped for an empty text"

    return converted_rows(source, columns, convert, key="embed")


class Embedder(nn.Module):
    """One micro-batch's texts as vectors of length 1. The batch's targets are the tokens that are pooled."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: rl.Packed) -> Tensor:
        return F.normalize(rl.sum_by_row(hidden_states(self.model, batch).float(), batch), dim=-1)


def contrast(queries: Tensor, documents: Tensor, answers: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return each query's loss, and the rank of its positive among the documents. Change what is trained here."""
    scores = scale * queries @ documents.T
    own, negatives = scores.gather(1, answers[:, :1]), scores.scatter(1, answers, -torch.inf)  # no answer is a negative
    losses = -F.log_softmax(torch.cat([own, negatives], dim=1), dim=1)[:, 0]
    return losses, 1 + (~(negatives < own)).sum(1)  # a tie, or a NaN, counts against the model


def gather(parts: list[Tensor], batches: list[rl.Packed], count: int) -> tuple[Tensor, Tensor]:
    """Return all ranks' vectors in the order of their texts, and where this rank's are. Every rank must call it."""
    mine = torch.cat(parts).detach()
    places = rl.to_device(torch.tensor([text for batch in batches for text in batch.rows]).long(), mine.device)
    vectors = mine.new_zeros(count, mine.shape[1]).index_copy_(0, places, mine)
    if dist.get_world_size() > 1:
        dist.all_reduce(vectors)
    return vectors, places


@torch.no_grad()
def evaluate(embedder: Embedder, valid: Rows, args: Args, device: Any, dtype: Any) -> tuple[Any, Any]:
    """Search all the held-out documents for each held-out query. Every rank must call it."""
    texts, lengths, answers = embedding.lay_out(valid, range(len(valid)))
    batches = [pack_labelled(texts, some) for some in run.eval_batches(args, lengths)]
    embedder.eval()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        vectors, _ = gather([embedder(batch.to(device)) for batch in batches], batches, len(lengths))
    embedder.train()
    slices = zip(vectors[: len(valid)].split(256), answers.to(device).split(256), strict=True)  # to bound the scores
    found = [contrast(queries, vectors[len(valid) :], known, args.scale) for queries, known in slices]
    losses, ranks = (torch.cat(column).tolist() for column in zip(*found, strict=True))
    metrics = {f"eval_recall_at_{k}": sum(rank <= k for rank in ranks) / len(ranks) for k in (1, 10)}
    metrics["eval_mrr"] = sum(1 / rank for rank in ranks) / len(ranks)
    predictions = [{"texts": json.loads(row), "rank": rank} for row, rank in zip(valid["texts"], ranks, strict=True)]
    return run.mean_losses(valid, losses, [1] * len(valid)) | metrics, predictions


def main(args: Args) -> None:
    rank, world, device = rl.ddp_setup(timeout=args.ddp_timeout)
    dtype = rl.autocast_dtype(args.mixed_precision, device)
    datasets = datasets_of(args, ("anchor_column", "positive_column", "negative_columns"), sample=sample)
    splits = {name: [part and read_rows(one.flags, part) for part in one.sources] for name, one in datasets.items()}
    train, valid = mix_splits(args, datasets, splits)  # holds rows out where there is no evaluation file
    config, tokenizer = config_and_tokenizer(args, (train or valid)["texts"], decoder=False)
    train, valid = embedding.tokenize(args, (train, valid), tokenizer, config)  # with the base's prompts and pooling
    if args.preview:
        for row in range(min(5, len(data := train or valid))):
            rl.say("\n    ".join(tokenizer.batch_decode(embedding.lay_out(data, [row])[0]["input_ids"])))
        return rl.say(data.summary())
    rl.say(f"{world} x {device.type}, {dtype}")
    plan = run.plan_run(args, __file__, train=train, valid=valid, metrics=METRICS)
    run.refuse_router_loss(config, plan)  # transformers computes none without a language model's head

    model = run.load_model(AutoModel, args, plan, config, tokenizer, device, dtype)
    packed = use_row_attention(model)
    embedder = Embedder(model)
    if args.fsdp:
        net = rl.shard(embedder, device, compute_dtype=dtype, cpu_offload=args.cpu_offload)
    else:
        net = rl.replicate(embedder, device, find_unused=may_skip_weights(model))  # DDP, if there are several ranks
    optimizer = run.choose_optimizer(args, rl.decay_param_groups(embedder, args.weight_decay), model)  # or your own
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    log = run.Log(args, plan, model=model, why_no_gradient="A step needs a negative, or rows with different positives.")
    state: dict[str, Any] = {"scaler": scaler, "log": log}
    run.resume(plan, model, optimizer, state)

    def prepare(step: int) -> tuple[int, list[rl.Packed], int, Tensor]:
        texts, lengths, answers = embedding.lay_out(train, plan.rows_at(step))
        cut: dict[str, Any] = run.ceilings(args) | {"rank": rank, "world": world, "packed": packed, "device": device}
        cut["max_rows"] = min(cut["max_rows"], len(answers)) * math.ceil(len(lengths) / len(answers))  # now in texts
        batches = [pack_labelled(texts, some) for some in rl.cut_step([*range(len(lengths))], lengths, **cut)]
        return step, batches, len(lengths), answers

    def embed(step: int, at: int, batch: rl.Packed) -> Tensor:
        rl.seed_step(args.seed, step, at * world + rank)  # so that both passes draw the same dropout
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return net(batch.to(device))

    steps = rl.prefetch(prepare, range(plan.start, plan.total), args.dataloader_num_workers)
    validate = partial(evaluate, embedder, valid, args, device, dtype)
    stop_requested = rl.watch_signals()
    if plan.eval_first:
        log.evaluation(0, *validate())

    for step, batches, count, answers in steps:
        # The loss needs all the step's vectors. Only the last micro-batch keeps its activations, so others run twice.
        *early, last = enumerate(batches)
        with torch.no_grad():
            parts = [embed(step, *one) for one in early]
        with rl.sync_gradients(net, not early):
            parts.append(embed(step, *last))
            vectors, places = gather(parts, batches, count)
            queries, documents = vectors.requires_grad_().tensor_split([len(answers)])
            loss = contrast(queries, documents, rl.to_device(answers, device), args.scale)[0].sum()
            # Every rank has the whole loss, and passes on its own texts' share. Ranks average, and shares must add up.
            (gradient,) = torch.autograd.grad(scaler.scale(loss * world / len(answers)), vectors)
            gradients = gradient[places].split([*map(len, parts)])
            parts[-1].backward(gradients[-1])
        for at, batch in early:
            with rl.sync_gradients(net, at == len(early) - 1):
                embed(step, at, batch).backward(gradients[at])
        for at, batch in enumerate(batches):
            once = int(rank == at == 0)  # the log adds up all ranks and micro-batches
            log.add(loss * once, targets=len(answers) * once, rows=len(answers) * once, batch=batch)

        scaler.unscale_(optimizer)
        norm = rl.clip_gradients(embedder.parameters(), args.max_grad_norm)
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
    embedding.record_pooling(plan.output_dir, config.get_text_config().hidden_size)
    if went_back or plan.eval_last:
        log.evaluation(plan.total, *validate())
    run.finish(plan, log)


if __name__ == "__main__":
    with run.clean_exit():
        main(run.parse_settings(Args))
