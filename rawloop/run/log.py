"""One log for metrics.jsonl, the terminal, TensorBoard and wandb. Only rank 0 writes."""

import dataclasses
import json
import re
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from rawloop.checkpoint.adapters import stock_model
from rawloop.data.cache import short_hash
from rawloop.distributed import gather_in_order, rank_and_world, sum_over_ranks
from rawloop.errors import UsageError, is_rank_zero, say
from rawloop.folders import write_atomically
from rawloop.models.forward import tree_for
from rawloop.packing import Packed
from rawloop.run.datasets import DatasetFigures
from rawloop.run.flags import RunFlags
from rawloop.run.plan import Plan
from rawloop.run.speed import decoder_flops, peak_memory_gib, peak_tflops

SKIPS, LEARNT, COUNT = "skips in a row", "has learnt", " (tokens counted)"
EPISODE = {"messages", "turns"}  # a sample with these is shown turn by turn
STEPS_TO_SHOW_A_GRADIENT = 20
MAX_SKIPS_IN_A_ROW = 10
USUAL_CAUSE = "Either the loss does not depend on the trained weights, or the rows give it nothing to improve."
Lines = Sequence[Mapping[str, Any]]


class Log:
    """Writes a run's metrics and samples. Put it in a checkpoint's `state`, so that a resumed run logs the same."""

    def __init__(
        self,
        args: RunFlags,
        plan: Plan,
        *,
        tensorboard_folder: str = "tensorboard",
        model: Any = None,
        why_no_gradient: str = USUAL_CAUSE,
    ) -> None:
        """Given a causal language `model`, it also reports the share of the devices' peak rate that is used (MFU)."""
        self.flops = decoder_flops(model)
        peak = args.peak_tflops or peak_tflops()
        self.peak_flops = peak and peak * 1e12 * rank_and_world()[1]
        self.work = {"tokens": 0.0, "shared": 0.0, "flops": 0.0}  # since the last line, so not in a checkpoint
        self.model, self.tokens, self.shared = model, 0.0, 0.0
        self.path = plan.output_dir / "metrics.jsonl"
        self.total, self.batch_size = plan.total, plan.batch_size
        self.sums: dict[str, Any] = {"loss": 0.0, "targets": 0, "rows": 0, "micro_batches": 0}
        self.skips = 0  # the last steps in a row that were skipped; kept here, it outlasts a restart
        self.has_learnt: Any = False  # whether any step has had a gradient that is not zero
        self.why_no_gradient = why_no_gradient
        self.clock, self.clock_step = time.perf_counter(), plan.start
        self.seconds: Any = Counter()  # by phase, since the last line
        self.phase: str | None = None
        self.phase_began = self.clock
        self.args = args
        self.by_dataset = DatasetFigures(plan)
        self.scores: dict[int, float | None] = {}  # by step, for ranking checkpoints
        self.latest: tuple[Mapping[str, float], Lines] = {}, []  # the last evaluation's metrics and predictions
        self.evaluated: set[int] = set()
        self.sampled: set[int] = set()
        self.tensorboard = self.wandb = self.bar = None
        if not is_rank_zero():
            return
        self.evaluated = {
            line["step"] for line in _rewind(self.path, plan.start) if any(name.startswith("eval_") for name in line)
        }
        self.sampled = {line["step"] for line in _rewind(self.path.with_name("samples.jsonl"), plan.start)}
        if "tensorboard" in args.report_to:
            from torch.utils.tensorboard import SummaryWriter

            self.tensorboard = SummaryWriter(plan.output_dir / tensorboard_folder, purge_step=plan.start + 1)
        if "wandb" in args.report_to:
            self.wandb = _start_wandb(plan, args.project, args.run_name, dataclasses.asdict(args))
        if plan.start < plan.total and sys.stderr.isatty():
            self.bar = tqdm(total=plan.total, initial=plan.start, unit="step", dynamic_ncols=True)

    def add(
        self,
        loss: Tensor,
        *,
        targets: float,
        rows: int,
        batch: Packed | None = None,
        per_token: Mapping[str, Any] | None = None,
        **terms: Tensor | float,
    ) -> None:
        """Count one micro-batch: its summed loss and any `terms` of it, its own targets and rows. No host read.

        Given the `batch`, its tokens count toward the throughput. Each vector in `per_token` is logged as its own mean.
        """
        for name, vector in (per_token or {}).items():
            terms |= {name: vector.sum(), name + COUNT: len(vector)}
        if batch is not None and batch.rows:
            self.work["tokens"] += sum(batch.lengths) + sum(batch.source.lengths if batch.source else ())
            tree = None if self.model is None else tree_for(stock_model(self.model), batch)
            computed = tree.tokens if tree else batch
            self.work["shared"] += len(batch.input_ids) - len(computed.input_ids)
            lengths = computed.branch_lengths or [(length, length) for length in computed.lengths]
            self.work["flops"] += self.flops.of(lengths, len(batch.targets)) if self.flops else 0
        counts = {"loss": loss, "targets": targets, "rows": rows, "micro_batches": 1}
        for name, value in (counts | terms).items():
            self.sums[name] = self.sums.get(name, 0) + (value.detach() if isinstance(value, Tensor) else value)

    def restart_clock(self) -> None:
        """Leave the time until now out of the next line's throughput."""
        self.clock = time.perf_counter()

    def begin(self, phase: str | None) -> None:
        """Count the time from now as `PHASE_seconds`, until the next phase begins or the step is logged or recorded."""
        now = time.perf_counter()
        if self.phase:
            self.seconds[self.phase] += now - self.phase_began
        self.phase, self.phase_began = phase, now

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the time inside as `reward_seconds`, and not as the present phase's. Between phases it is left out."""
        phase = self.phase
        self.begin("reward" if phase else None)
        try:
            yield
        finally:
            self.begin(phase)

    def record_step(
        self, step: int, grad_norm: Tensor | float | None, *, skipped: bool, scaler: Any = None, loss_scale: float = 1.0
    ) -> str | None:
        """Move the progress bar on. If the run learns nothing, return why: its steps are skipped, or have no gradient.

        Under fp16, give the `scaler` before its update, or else the `loss_scale` that the step had.
        """
        self.begin(None)
        if self.bar is not None:
            self.bar.update()
        if not skipped:
            self.skips = 0
        elif (scale := scaler.get_scale() if scaler else loss_scale) > 1:  # fp16 is only finding its scale
            say(f"step {step}: fp16 overflow at loss scale {scale:g}, update skipped")
        else:
            say(f"step {step}: non-finite gradient, update skipped")
            self.skips += 1
        if self.skips >= MAX_SKIPS_IN_A_ROW:
            return (
                f"The gradient was not finite for {MAX_SKIPS_IN_A_ROW} steps in a row, up to step {step}. "
                "Try a lower --learning_rate, or fp32."
            )
        if self.has_learnt is True:
            return None
        if grad_norm is not None and not skipped:
            self.has_learnt = (grad_norm > 0) | self.has_learnt  # it stays on the device until it must be known
        if step == self.total or (step >= STEPS_TO_SHOW_A_GRADIENT and not skipped):
            self.has_learnt = bool(self.has_learnt)
            if not self.has_learnt:
                cause = "No step's gradient was finite. Try fp32." if skipped else self.why_no_gradient
                return f"Nothing has been learnt: no step up to step {step} had a gradient. {cause}"
        return None

    def end_step(
        self, step: int, grad_norm: Tensor | float | None, *, skipped: bool, scaler: Any = None, loss_scale: float = 1.0
    ) -> None:
        """As `record_step`, but raise what that returns."""
        if problem := self.record_step(step, grad_norm, skipped=skipped, scaler=scaler, loss_scale=loss_scale):
            raise UsageError(problem)

    def training(self, step: int, **values: Tensor | float) -> None:
        """Write the mean loss since the last such line, the throughput and `values`. Every rank must call it."""
        self.begin(None)
        sums, now = self._totals(), time.perf_counter()
        steps, seconds = step - self.clock_step, now - self.clock
        self.sums, self.clock, self.clock_step = dict.fromkeys(sums, 0), now, step
        counts = {name: round(sums.pop(name)) for name in ("rows", "micro_batches")}
        targets = sums.pop("targets")
        own_counts = {name.removesuffix(COUNT): sums.pop(name) for name in [*sums] if name.endswith(COUNT)}
        sums = {name: total for name, total in sums.items() if own_counts.get(name) != 0}
        phases = {f"{phase}_seconds": spent / steps for phase, spent in self.seconds.items()}
        self.seconds.clear()
        line = {
            **{name: total / (own_counts.get(name, targets) or float("nan")) for name, total in sums.items()},
            **{name: value if isinstance(value, int) else float(value) for name, value in values.items()},
            "targets": targets,
            **counts,
            **self.by_dataset.training(step),
            "rows_per_second": steps * self.batch_size / seconds,
            "seconds_per_step": seconds / steps,
            **phases,
            "peak_memory_gib": peak_memory_gib(),
        }
        tokens, shared, flops = sum_over_ranks(*self.work.values())
        self.work = dict.fromkeys(self.work, 0.0)
        self.tokens, self.shared = self.tokens + tokens, self.shared + shared
        speed = f"{line['rows_per_second']:.1f} rows/s"
        if tokens:
            line["tokens_per_second"] = tokens / seconds
            speed = f"{tokens / seconds:,.0f} tokens/s"
        if flops and self.peak_flops:
            line["mfu"] = flops / seconds / self.peak_flops
            speed += f"  MFU {line['mfu']:.1%}"
        speed += f"  {line['peak_memory_gib']:.1f} GiB"
        self._write(step, line)
        # A skipped step has a line of its own, and figures for each source of data would fill the terminal.
        shown = {
            name: line[name] for name in (*sums, *values) if name != "skipped" and (name in sums or "/" not in name)
        } | phases
        if self.bar is not None:
            self.bar.set_postfix_str(f"{format_metrics(shown)}  {speed}")
        else:
            say(f"step {step}/{self.total}  {format_metrics(shown)}  {speed}")

    def evaluation(self, step: int, metrics: Mapping[str, float], predictions: Lines = (), samples: Lines = ()) -> None:
        """Write a step's evaluation and samples, unless the files have them. `finish` writes the predictions."""
        metrics, predictions = self.by_dataset.evaluation(metrics, predictions)
        self.latest = metrics, predictions
        self.scores[step] = _score(self.args, metrics)
        if step not in self.evaluated:
            self.evaluated.add(step)
            self._write(step, metrics)
            say(f"step {step}/{self.total}  {format_metrics(metrics)}")
        self.samples(step, samples)
        if step == 0:
            self.restart_clock()

    def samples(self, step: int, rows: Lines) -> None:
        """Write generations, each with a `prompt` and a `text`, to samples.jsonl, and show a few."""
        if not rows or not is_rank_zero() or step in self.sampled:
            return
        self.sampled.add(step)
        _append(self.path.with_name("samples.jsonl"), [{"step": step, **row} for row in rows])
        shown, most = [*map(_as_text, rows)], 2 if rows[0].keys() >= EPISODE else 6
        say(textwrap.indent("\n".join(shown[:: -(-len(shown) // most)]), "  "))
        if self.tensorboard is not None:
            as_code = textwrap.indent("\n".join(shown), "    ")  # so that nothing in it is taken for markup
            self.tensorboard.add_text("samples", as_code, step)
        if self.wandb is not None:
            # A column must have one type. `text` has the contents of the messages.
            names = [name for name in dict.fromkeys(chain(*rows)) if name not in ("messages", "fields")]
            table = sys.modules["wandb"].Table(names, [[*map(row.get, names)] for row in rows])
            self.wandb.log({"step": step, "samples": table})

    def state_dict(self) -> dict[str, float]:
        """Return the sums over all ranks, and `skips`. Every rank must call it."""
        return self._totals() | {SKIPS: self.skips, LEARNT: bool(self.has_learnt)} | self.by_dataset.state_dict()

    def load_state_dict(self, sums: dict[str, float]) -> None:
        self.restart_clock()
        self.by_dataset.take_state(sums)
        self.skips = int(sums.pop(SKIPS, 0))
        self.has_learnt = sums.pop(LEARNT, True)
        self.sums = sums if is_rank_zero() else dict.fromkeys(sums, 0)

    def close(self) -> None:
        for output in (self.bar, self.tensorboard):
            if output is not None:
                output.close()
        if self.wandb is not None:
            self.wandb.finish()
        if self.shared:
            say(f"Computing the rows' shared starts only once saved {self.shared / self.tokens:.0%} of the tokens.")

    def _totals(self) -> dict[str, float]:
        # A rank may not have met every term, as when it ran only fillers.
        names = dict.fromkeys(chain.from_iterable(gather_in_order({rank_and_world()[0]: [*self.sums]})))
        return dict(zip(names, sum_over_ranks(*(self.sums.get(name, 0) for name in names)), strict=True))

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        if not is_rank_zero():
            return
        _append(self.path, [{"step": step, **values}])
        if self.tensorboard is not None:
            for name, value in values.items():
                self.tensorboard.add_scalar(name, value, step)
            self.tensorboard.flush()
        if self.wandb is not None:
            self.wandb.log({"step": step, **values})


def _score(args: RunFlags, metrics: Mapping[str, float]) -> float | None:
    """Return the number by which checkpoints are ranked, higher being better, or None if they are not ranked."""
    if args.metric_for_best_model is None or args.metric_for_best_model not in metrics:
        return None
    name = args.metric_for_best_model
    return metrics[name] * (1 if higher_is_better(name, args.greater_is_better) else -1)


def higher_is_better(metric: str, stated: bool | None) -> bool:
    return not metric.endswith(("loss", "perplexity", "kl", "mse", "mae")) if stated is None else stated


def _as_text(sample: Mapping[str, Any]) -> str:
    """An episode shows its last turns. Each line of a turn stands behind a bar, so none can pass for another turn."""
    if not sample.keys() >= EPISODE:
        return f"{sample['prompt'][-200:]!r} -> {sample['text'][:400]!r}"
    lines = ["episode  " + format_metrics({name: sample[name] for name in ("reward", "advantage") if name in sample})]
    for turn in sample["messages"][-12:]:
        text = turn["content"] if len(turn["content"]) <= 400 else turn["content"][:400] + "..."
        lines += [f"{'' if at else turn['role']:>11} | {line}" for at, line in enumerate(text.split("\n"))]
    return "\n".join("".join(one if one.isprintable() else ascii(one)[1:-1] for one in line) for line in lines)


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def json_line(row: Mapping[str, Any]) -> str:
    """Text stays readable, except for what a terminal would obey, or some readers would take for a line end."""
    text = json.dumps(row, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def _append(path: Path, rows: Lines) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.writelines(map(json_line, rows))
    except OSError as error:
        raise UsageError(f"Could not write {path}: {error.strerror}.") from None


def _rewind(path: Path, start: int) -> list[dict[str, Any]]:
    """Drop the lines of steps that will be run again, and any line torn by a kill. Return the others."""
    if not path.exists():
        return []
    kept = []
    for text in path.read_bytes().splitlines() if start else []:
        with suppress(ValueError, KeyError, TypeError):
            if (line := json.loads(text))["step"] <= start:
                kept.append(line)
    write_atomically(path, map(json_line, kept))
    return kept


def _start_wandb(plan: Plan, project: str, name: str | None, settings: dict[str, Any]) -> Any:
    import wandb

    # The id lives in the folder, so a resumed run continues its curves and a deleted folder starts new ones.
    id_file = plan.output_dir / ".wandb-id"
    if plan.start == 0 or not (id_file.exists() and re.fullmatch(b"[0-9a-f]{12}", id_file.read_bytes())):
        write_atomically(id_file, short_hash([str(plan.output_dir), time.time_ns()])[:12])
    try:
        run = wandb.init(
            project=project,
            name=name or plan.output_dir.name,
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            mode="offline" if (name or "").split("-")[-1] == "debug" else None,  # as `--tag debug` names it
            dir=plan.output_dir,
            config=settings,
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        raise UsageError(f"--report_to wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    run.define_metric("*", step_metric="step")  # wandb's own counter cannot go back after a resume
    return run
