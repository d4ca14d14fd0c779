"""The texts of an embedding model, read and pooled as its sentence-transformers files record."""

import json
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils import cached_file

from rawloop.checkpoint.manifest import rewrite
from rawloop.checkpoint.run_folder import ADAPTER, EXPORT
from rawloop.data.cache import Columns, Rows
from rawloop.data.long_texts import within_reach
from rawloop.data.mixing import map_sources
from rawloop.data.prepare import token_rows
from rawloop.errors import UsageError, is_rank_zero, say
from rawloop.models.loading import load_or_blame
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.packing import IGNORE
from rawloop.run.flags import RecipeFlags
from rawloop.run.models import length_limit
from rawloop.text.inputs import encode_texts

MODULES, POOLING = "modules.json", "1_Pooling/config.json"
SETTINGS = (POOLING, "sentence_bert_config.json", "config_sentence_transformers.json")
KINDS = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]  # and their folders
# For a text of n tokens, the labels that make targets of the tokens that are pooled.
LABELS = {"mean": lambda n: [0] * n, "cls": lambda n: [0], "lasttoken": lambda n: [IGNORE] * (n - 1) + [0]}
# Any other value of these settings would give the export other vectors than were trained.
USUAL: dict[str, Any] = dict.fromkeys(["truncate_dim", "query_length", "document_length", "processing_kwargs"])
USUAL["modality_config"] = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


def tokenize(args: RecipeFlags, splits: Iterable[Rows | None], tokenizer: Any, config: Any) -> list[Any]:
    """Add tokens to each split's rows, whose `texts` are a JSON list of a query and its documents."""
    base, read = args.model_name_or_path, partial(_read_files, revision=args.revision)
    how = _follow(load_or_blame(read, base, "model_name_or_path") if base else {})
    how["max_length"] = length_limit(args, config, how["max_length"] or tokenizer.model_max_length)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # sentence-transformers pads with it
    encode = partial(token_rows, encode=_encode, tokenizer=tokenizer, as_text=args.control_strings != "tokens", **how)
    splits = [rows and map_sources(encode, rows) for rows in splits]
    ask_for_vocabulary(config, tokenizer, max(int(rows["input_ids"].values.max()) for rows in splits if rows))
    return splits


def lay_out(data: Rows, rows: Iterable[int]) -> tuple[dict[str, Any], np.ndarray, torch.Tensor]:
    """Return the texts for `pack_labelled` (each row's query, then each distinct document), their lengths and answers.

    A row's answers are documents' numbers: its positive, then its query's other positives and the query's own text.
    """
    queries, documents, pairs, positives = [], dict[str, Any](), [], dict[str, set[str]]()
    for row in rows:
        query, *others = json.loads(data["texts"][row])
        first, *rest = np.split(data["input_ids"][row], data["ends"][row][:-1])
        queries.append(first)
        documents.update(zip(others, rest, strict=True))
        pairs.append((query, others[0]))
        positives.setdefault(query, {query}).add(others[0])
    number = {text: at for at, text in enumerate(documents)}
    answers = [[number[own], *(number.get(text, number[own]) for text in positives[query])] for query, own in pairs]
    tokens, most = [*queries, *documents.values()], max(map(len, answers))
    lengths = [*map(len, tokens)]
    texts = {"input_ids": tokens, "labels": [*map(LABELS[data["pooling"][0]], lengths)]}
    return texts, np.array(lengths), torch.tensor([one + one[:1] * (most - len(one)) for one in answers])


def record_pooling(run_folder: Path, width: int) -> None:
    """Record mean pooling in a run's exports, unless they have their base's files. Only rank 0 writes."""
    modules = [{"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in KINDS]
    for export in (run_folder / EXPORT, run_folder / ADAPTER):
        if is_rank_zero() and export.exists() and not (export / MODULES).exists():
            (export / POOLING).parent.mkdir(exist_ok=True)
            rewrite(export, POOLING, json.dumps({"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}))
            rewrite(export, MODULES, json.dumps(modules))


def _read_files(base: str, revision: str | None) -> dict[str, Any]:
    """Return the settings of all the files together, and the `kinds` of module. Without modules.json there are none."""
    find = partial(cached_file, base, revision=revision, _raise_exceptions_for_missing_entries=False)
    files = {name: json.loads(Path(path).read_bytes()) for name in (MODULES, *SETTINGS) if (path := find(name))}
    if kinds := [(module["type"].rpartition(".")[2], module["path"]) for module in files.pop(MODULES, ())]:
        return {key: value for file in files.values() for key, value in file.items()} | {"kinds": kinds}
    say(f"{base} has no {MODULES} of sentence-transformers, so a text's vector is the mean of its tokens'.")
    return {}


def _follow(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `_encode` for these settings, or refuse them."""
    kinds, score = settings.get("kinds", KINDS), settings.get("similarity_fn_name") or "cosine"
    older = [key.split("_")[2] for key in settings if key.startswith("pooling_mode_") and settings[key]]
    pooling = str(settings.get("pooling_mode") or " and ".join(older) or "mean")
    named = settings.get("prompts") or {}
    default = named.get(settings.get("default_prompt_name")) or ""
    prompts = named.get("query") or default, named.get("document") or named.get("passage") or default
    faults = {f"{key} {settings.get(key)}": (settings.get(key) or usual) != usual for key, usual in USUAL.items()} | {
        f"the modules {', '.join(kind for kind, _ in kinds)}": kinds not in (KINDS, KINDS[:2]),
        f"the pooling {pooling}": pooling not in LABELS,
        "pooling that leaves out the prompt": any(prompts) and not settings.get("include_prompt", True),
        f"the similarity {score}": score != "cosine" and kinds != KINDS,  # normalised, a dot product is a cosine
    }
    if fault := next(filter(faults.get, faults), None):
        advice = "This recipe trains the cosine of a Transformer's mean, CLS or last token."
        raise UsageError(f"--model_name_or_path: its sentence-transformers files ask for {fault}. {advice}")
    lower, limit = settings.get("do_lower_case", False), settings.get("max_seq_length")
    return {"pooling": pooling, "prompts": prompts, "lower": lower, "max_length": limit}


def _encode(
    batch: Columns, counts: Counter[str], tokenizer: Any, *, pooling: str, prompts: Any, lower: bool, **how: Any
) -> Columns:
    def encode(prompt: str, texts: Iterable[str]) -> Any:
        texts = ((prompt + text).lower() if lower else prompt + text for text in texts)
        kept = within_reach(texts, how["max_length"], tokenizer.truncation_side)
        encoded = encode_texts({"text": kept}, counts, tokenizer, format=prompt, **how)["input_ids"]
        return (tokens or [tokenizer.pad_token_id] for tokens in encoded)  # a tokenizer may remove every character

    rows = [*map(json.loads, batch["texts"])]
    queries = encode(prompts[0], (row[0] for row in rows))
    documents = encode(prompts[1], (text for row in rows for text in row[1:]))
    pieces = [[next(queries), *islice(documents, len(row) - 1)] for row in rows]
    ends = [[*accumulate(map(len, row))] for row in pieces]  # a row's texts lie end to end
    return {"input_ids": [[*chain(*row)] for row in pieces], "ends": ends, "pooling": [pooling] * len(rows)}
