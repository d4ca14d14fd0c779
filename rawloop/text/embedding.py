"""How an embedding model reads a text and pools it into a vector, as its sentence-transformers files record that."""

import json
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils import cached_file

from rawloop.checkpoint.run_folder import ADAPTER, EXPORT
from rawloop.data.cache import Columns, Rows
from rawloop.data.long_texts import within_reach
from rawloop.data.mixing import map_sources
from rawloop.data.prepare import token_rows
from rawloop.errors import UsageError, is_rank_zero, say
from rawloop.folders import write_atomically
from rawloop.models.loading import load_or_blame
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.packing import IGNORE
from rawloop.run.flags import RecipeFlags
from rawloop.run.models import length_limit
from rawloop.text.chat.control import control_strings

MODULES, POOLING = "modules.json", "1_Pooling/config.json"
SETTINGS = (POOLING, "sentence_bert_config.json", "config_sentence_transformers.json")
KINDS = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]  # and their folders
POOLED = {"mean": slice(None), "cls": slice(1), "lasttoken": slice(-1, None)}  # the tokens that are averaged
# Any other value of these settings would give the export other vectors than were trained.
USUAL: dict[str, Any] = dict.fromkeys(["truncate_dim", "query_length", "document_length", "processing_kwargs"])
USUAL["modality_config"] = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


def read_files(args: RecipeFlags, config: Any) -> dict[str, Any]:
    """Return the content of the base's sentence-transformers files by name, or else of new ones for mean pooling."""

    def read(base: str) -> dict[str, Any]:
        find = partial(cached_file, base, revision=args.revision, _raise_exceptions_for_missing_entries=False)
        return {name: json.loads(Path(path).read_bytes()) for name in (MODULES, *SETTINGS) if (path := find(name))}

    files = load_or_blame(read, args.model_name_or_path, "model_name_or_path") if args.model_name_or_path else {}
    if MODULES in files:
        return files
    say(f"The model has no {MODULES} of sentence-transformers, so a text's vector is the mean of its tokens'.")
    modules = [{"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in KINDS]
    return {MODULES: modules, POOLING: {"word_embedding_dimension": config.get_text_config().hidden_size}}


def export_files(run_folder: Path, files: dict[str, Any]) -> None:
    """Add the files to a run's `model/` and `adapter/` where they lack them. Only rank 0 writes."""
    for export in (run_folder / EXPORT, run_folder / ADAPTER):
        for name, content in files.items():
            if is_rank_zero() and export.exists() and not (export / name).exists():
                (export / name).parent.mkdir(exist_ok=True)
                write_atomically(export / name, json.dumps(content, indent=2))


def tokenize(rows: Rows, args: RecipeFlags, files: dict[str, Any], tokenizer: Any, config: Any) -> Rows:
    """Add tokens to rows whose `texts` are a JSON list of a query and its documents, or refuse the model's `files`.

    A row's texts lie end to end in `input_ids`, and stop at its `ends`. `labels` are -100 where a token is not pooled.
    """
    settings = {key: value for name in SETTINGS for key, value in files.get(name, {}).items()}
    kinds = [(module["type"].rpartition(".")[2], module["path"]) for module in files[MODULES]]
    older = [key.split("_")[2] for key in settings if key.startswith("pooling_mode_") and settings[key]]
    mode = str(settings.get("pooling_mode") or " and ".join(older) or "mean")
    named = settings.get("prompts") or {}
    default = named.get(settings.get("default_prompt_name")) or ""
    prompts = named.get("query") or default, named.get("document") or named.get("passage") or default
    score = settings.get("similarity_fn_name") or "cosine"
    faults = {f"{key} {settings.get(key)}": (settings.get(key) or usual) != usual for key, usual in USUAL.items()} | {
        f"the modules {', '.join(kind for kind, _ in kinds)}": kinds not in (KINDS, KINDS[:2]),
        f"the pooling {mode}": mode not in POOLED,
        "pooling that leaves out the prompt": any(prompts) and not settings.get("include_prompt", True),
        f"the similarity {score}": score != "cosine" and kinds != KINDS,  # normalised, a dot product is a cosine
    }
    if fault := next(filter(faults.get, faults), None):
        advice = "This recipe trains the cosine of a Transformer's mean, CLS or last token."
        raise UsageError(f"--model_name_or_path: its sentence-transformers files ask for {fault}. {advice}")

    limit = length_limit(args, config, settings.get("max_seq_length") or tokenizer.model_max_length)
    how = {"mode": mode, "lower": settings.get("do_lower_case"), "as_text": args.control_strings != "tokens"}
    rows = map_sources(lambda one: token_rows(one, _encode, tokenizer, prompts=prompts, limit=limit, **how), rows)
    ask_for_vocabulary(config, tokenizer, int(rows["input_ids"].values.max()))
    return rows


def lay_out(data: Rows, rows: Iterable[int]) -> tuple[dict[str, Any], np.ndarray, torch.Tensor]:
    """Return the texts for `pack_labelled` (each row's query, then each distinct document), their lengths and answers.

    A row's answers are documents' numbers: its positive, then its query's other positives and the query's own text.
    """
    queries, documents, pairs, positives = [], dict[str, Any](), [], dict[str, set[str]]()
    for row in rows:
        query, *others = json.loads(data["texts"][row])
        columns = (np.split(data[name][row], data["ends"][row][:-1]) for name in ("input_ids", "labels"))
        first, *rest = zip(*columns, strict=True)
        queries.append(first)
        documents.update(zip(others, rest, strict=True))
        pairs.append((query, others[0]))
        positives.setdefault(query, {query}).add(others[0])
    number = {text: at for at, text in enumerate(documents)}
    answers = [[number[own], *(number.get(text, number[own]) for text in positives[query])] for query, own in pairs]
    tokens, labels = zip(*queries, *documents.values(), strict=True)
    most = max(map(len, answers))
    padded = torch.tensor([one + one[:1] * (most - len(one)) for one in answers])
    return {"input_ids": tokens, "labels": labels}, np.array([*map(len, tokens)]), padded


def _encode(batch: Columns, counts: Counter[str], tokenizer: Any, *, prompts: Any, limit: int, **how: Any) -> Columns:
    columns: dict[str, list[Any]] = {"input_ids": [], "labels": [], "ends": []}
    control = control_strings(tokenizer)
    for row in map(json.loads, batch["texts"]):
        starts = [prompts[0], *[prompts[1]] * (len(row) - 1)]
        texts = [start + text for start, text in zip(starts, row, strict=True)]
        texts = within_reach(map(str.lower, texts) if how["lower"] else texts, limit, tokenizer.truncation_side)
        reader = control.choose(texts, counts, as_text=how["as_text"], format="".join(starts))
        pieces = reader(texts, verbose=False)["input_ids"]
        if max(map(len, pieces)) > limit:
            counts[f"with a text cut to {limit} tokens"] += 1
            pieces = reader(texts, truncation=True, max_length=limit)["input_ids"]
        pieces = [tokens or [0] for tokens in pieces]  # a tokenizer may remove all of a text's characters
        labels = [np.full(len(tokens), IGNORE) for tokens in pieces]
        for own in labels:
            own[POOLED[how["mode"]]] = 0
        columns["input_ids"].append(np.concatenate(pieces).tolist())
        columns["labels"].append(np.concatenate(labels).tolist())
        columns["ends"].append(np.cumsum([*map(len, pieces)]).tolist())
    return columns
