"""embed.py against plain PyTorch and sentence-transformers."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from edits import before, edited, prelude, wrap
from launch import EMBED, ROOT, logged, read_jsonl, refused, train, weights
from recipe_cases import SEARCHES
from tiny import byte_tokenizer, save_model, write_jsonl
from variants import swept

import rawloop as rl
from rawloop.checkpoint.manifest import is_untouched
from rawloop.data.records import Source
from rawloop.recipes.embed import Args, Embedder, contrast, read_rows
from rawloop.text import embedding, use_row_attention

A, B, C, D = "ba be bi", "da de", "fa fe fi fo", "ga"
# A row twice, a positive that two queries share, a query with two positives, and a query that is also a document.
REPEATS = [(A, B), (A, B), (C, B), (A, D), (D, C)]
ROWS = [*SEARCHES[:6], *({"query": query, "positive": positive, "negatives": []} for query, positive in REPEATS)]
PROMPTS = {"query": "ka ke ki ko ku ka ke: ", "document": "ko: "}


def save_base(folder, family="bert", files=None, kind=transformers.AutoModel, **options):
    tokenizer = byte_tokenizer(decoder=False)
    if family == "qwen3":  # as Qwen3-Embedding has, although it is given plain text
        tokenizer.pad_token = tokenizer.pad_token if files else None  # many language models have none
        tokenizer.chat_template = "{% for message in messages %}gu {{ message.content }}{% endfor %}"
    save_model(folder, tokenizer, family, kind, **options)
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def older_files(pooling, *more, inputs=None, **settings):
    """The files in the form that most published models have."""
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}" * (at > 0), "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    modes = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{mode}": True for mode in pooling.split()}
    files = {"modules.json": modules, "1_Pooling/config.json": {"word_embedding_dimension": 32, **modes}}
    return files | {"config_sentence_transformers.json": settings, "sentence_bert_config.json": inputs or {}}


def one_step(base, folder):
    flags = {"model_name_or_path": base, "data_path": write_jsonl(folder / "rows.jsonl", ROWS), "max_steps": 1}
    flags |= {"output_dir": folder / "run", "global_batch_size": len(ROWS), "eval_fraction": 0, "optim": "sgd"}
    return flags | {"learning_rate": 0.1, "max_grad_norm": 0, "mixed_precision": "no"}


def texts_of(row):
    return [row["query"], row["positive"], *row["negatives"]]


def plain_scores(rows, query_vector, document_vector):
    """Yield each row's scaled cosines: with its positive first, and then with each of its negatives."""
    documents = {text: document_vector(text) for row in rows for text in texts_of(row)[1:]}
    for row in rows:
        right = {row["query"], *(other["positive"] for other in rows if other["query"] == row["query"])}
        candidates = [row["positive"], *(text for text in documents if text not in right)]
        yield 20 * F.cosine_similarity(query_vector(row["query"]), torch.stack([documents[one] for one in candidates]))


def mean_loss(scores):
    return torch.stack([F.cross_entropy(one, torch.tensor(0)) for one in scores]).mean()


def assert_update(model, loss, folder):
    loss.backward()
    assert logged(folder, "loss") == [(1, pytest.approx(loss.item(), rel=1e-4))]
    trained = weights(folder / "model")
    for name, weight in model.named_parameters():
        expected = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close((weight - trained[name]) / 0.1, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "ranks", "more"),
    [
        ("bert", 1, {"per_device_train_batch_size": 11}),
        ("bert", 2, {"per_device_train_batch_size": 1}),
        ("mpnet", 2, {"per_device_max_tokens": 40}),  # padded
        ("qwen3", 2, {"per_device_train_batch_size": 2, "fsdp": True, "gradient_checkpointing": True}),
    ],
)
def test_any_cut_gives_the_update_of_one_plain_batch(family, ranks, more, tmp_path):
    is_decoder = family == "qwen3"
    files = older_files("lasttoken", prompts=PROMPTS) if is_decoder else None
    base = save_base(tmp_path / "base", family, files)
    assert ("end to end without padding" in train(EMBED, one_step(base, tmp_path) | more, ranks)) == (family != "mpnet")

    model, tokenizer = transformers.AutoModel.from_pretrained(base), transformers.AutoTokenizer.from_pretrained(base)

    def vector(role):
        def of(text):
            hidden = model(tokenizer(PROMPTS[role] * is_decoder + text, return_tensors="pt")["input_ids"])[0][0]
            return hidden[-1] if is_decoder else hidden.mean(0)

        return of

    assert_update(model, mean_loss(plain_scores(ROWS, vector("query"), vector("document"))), tmp_path / "run")


@pytest.mark.parametrize("ranks", [1, 2])
def test_with_dropout_the_update_is_that_of_one_backward_through_every_micro_batch(ranks, tmp_path):
    base = save_base(tmp_path / "base", dropout=0.2)
    keep = before("rl.clip_gradients", f"torch.save((batches, plan.rows_at(0)), f'{tmp_path}/{{rank}}.pt')")
    train(edited(EMBED, tmp_path, keep), one_step(base, tmp_path) | {"per_device_train_batch_size": 2}, ranks)

    model, vectors = transformers.AutoModel.from_pretrained(base).train(), {}
    use_row_attention(model)
    for rank in range(ranks):
        batches, order = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        assert len(batches) > 1
        for at, batch in enumerate(batches):
            rl.seed_step(42, 0, at * ranks + rank)
            vectors.update(zip(batch.rows, Embedder(model)(batch), strict=True))
    rows = [ROWS[row] for row in order]
    queries, documents = iter(range(len(rows))), [*dict.fromkeys(text for row in rows for text in texts_of(row)[1:])]
    scores = plain_scores(
        rows, lambda _: vectors[next(queries)], lambda text: vectors[len(rows) + documents.index(text)]
    )
    assert_update(model, mean_loss(scores), tmp_path / "run")


SAME_AGAIN = """
def same(again, first):
    torch.testing.assert_close(again, first, rtol=0, atol=1e-5)
    print("the same again")
    return again
"""


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("qwen3", {"lora_r": 2, "lora_dropout": 0.5, "gradient_checkpointing": True, "max_steps": 2}),
        swept("bert", {"torch_compile": True}),
    ],
)
def test_paths_that_differ_without_gradients_draw_the_same_dropout(family, more, tmp_path):
    flags = one_step(save_base(tmp_path / "base", family, dropout=0.2), tmp_path) | {"per_device_train_batch_size": 4}
    script = edited(EMBED, tmp_path, prelude(SAME_AGAIN), wrap("embed(step, at", "same({}, parts[at])"))
    output = train(script, flags | more)
    assert "the same again" in output and "Could not" not in output


def tokenized(base, rows, **flags):
    args = Args(model_name_or_path=str(base), data_path="rows", **flags)
    config, tokenizer = transformers.AutoConfig.from_pretrained(base), transformers.AutoTokenizer.from_pretrained(base)
    texts = read_rows(args, Source("rows", records=rows))
    return embedding.tokenize(args, [texts], tokenizer, config)[0]


def test_a_text_that_appears_twice_is_not_its_own_negative(tmp_path):
    _, lengths, answers = embedding.lay_out(tokenized(save_base(tmp_path), ROWS[-5:]), range(5))
    assert len(lengths) == 5 + 3  # the documents are B, D and C
    losses, ranks = contrast(torch.ones(5, 1), torch.ones(3, 1), answers, 20.0)
    candidates = [2, 2, 2, 2, 2]  # A: its own and C. C: B and D. D: C and B.
    assert losses.exp().tolist() == pytest.approx(candidates) and ranks.tolist() == candidates


CASES = {
    "mean": ("bert", older_files("mean_tokens", "Normalize", inputs={"max_seq_length": 8}), {}),
    "cls": ("bert", older_files("cls_token", inputs={"do_lower_case": True}, prompts={"query": "KA: "}), {}),
    "last token": ("qwen3", older_files("lasttoken", "Normalize", prompts=PROMPTS), {"lora_r": 2}),
    "no files": ("qwen3", None, {}),
    "saved today": ("bert", older_files("cls_token", "Normalize", prompts=PROMPTS), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_sentence_transformers_gives_the_same_vectors_and_figures(case, tmp_path):
    load = pytest.importorskip("sentence_transformers").SentenceTransformer
    family, files, more = CASES[case]
    kind = transformers.AutoModel if files else transformers.AutoModelForCausalLM
    base = save_base(tmp_path / "base", family, files, kind)
    if case == "saved today":
        load(str(base), device="cpu").save(str(base := tmp_path / "again"), create_model_card=False)
    held_out = [*SEARCHES[6:], {"query": "BA Be", "positive": "DA", "negatives": []}]
    flags = one_step(base, tmp_path) | {"eval_data_path": write_jsonl(tmp_path / "held.jsonl", held_out)}
    keep = before("embedder.train", f"torch.save(vectors, '{tmp_path}/vectors.pt')", within="evaluate")
    output = train(edited(EMBED, tmp_path, keep), flags | more | {"per_device_eval_batch_size": 4}, 1 + (case == "cls"))
    assert ("cut to 8 tokens" in output) == (case == "mean")

    documents = [*dict.fromkeys(text for row in held_out for text in texts_of(row)[1:])]
    for export in ["model", *["adapter"] * ("lora_r" in more)]:
        assert is_untouched(tmp_path / "run" / export)  # or the next export would set this one aside
        model = load(str(tmp_path / "run" / export), device="cpu")
        queries = model.encode_query([row["query"] for row in held_out], convert_to_tensor=True)
        theirs = torch.cat([queries, model.encode_document(documents, convert_to_tensor=True)])
        assert torch.allclose(theirs.norm(dim=1), torch.tensor(1.0)) == (case != "cls")
        torch.testing.assert_close(torch.load(tmp_path / "vectors.pt"), F.normalize(theirs), rtol=0, atol=1e-5)

    vectors, asked = torch.load(tmp_path / "vectors.pt"), iter(range(len(held_out)))
    scores = [
        *plain_scores(
            held_out, lambda _: vectors[next(asked)], lambda text: vectors[len(held_out) + documents.index(text)]
        )
    ]
    ranks = torch.tensor([line["rank"] for line in read_jsonl(tmp_path / "run/predictions.jsonl")])
    for rank, row in zip(ranks, scores, strict=True):
        assert 1 + (row > row[0] + 1e-4).sum() <= rank <= (row > row[0] - 1e-4).sum()
    expected = {"step": 1, "eval_loss": mean_loss(scores).item(), "eval_mrr": (1 / ranks).mean().item()}
    expected |= {f"eval_recall_at_{k}": (ranks <= k).float().mean().item() for k in (1, 10)}
    assert json.loads((tmp_path / "run/results.json").read_text()) == pytest.approx(expected, rel=1e-4)


WITHOUT_PROMPT = {"1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False}}


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (older_files("mean_tokens", "Dense", "Normalize"), "the modules Transformer, Pooling, Dense, Normalize"),
        (older_files("max_tokens"), "the pooling max"),
        (older_files("cls_token mean_tokens"), "the pooling mean and cls"),
        (older_files("mean_tokens", prompts=PROMPTS) | WITHOUT_PROMPT, "leaves out the prompt"),
        (older_files("cls_token", similarity_fn_name="dot"), "the similarity dot"),
        (older_files("cls_token", truncate_dim=8), "truncate_dim 8"),
        (older_files("lasttoken", inputs={"modality_config": {"message": {}}}), "modality_config"),
    ],
)
def test_files_that_cannot_be_followed_are_refused(files, named, tmp_path):
    with pytest.raises(rl.UsageError, match=f"--model_name_or_path: .*{named}"):
        tokenized(save_base(tmp_path, files=files), ROWS)


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.jsonl", '{"anchor": "q", "positive": "p", "negative_1": "m", "negative_2": "n", "negative_3": null}', {}),
        ("b.jsonl", '{"query": "", "positive": "x"}\n{"query": "q", "positive": "p", "negative": ["m", "", "n"]}', {}),
        ("c.csv", 'Query,Positive,Negatives\nq,p,"[""m"", ""n""]"', {}),
        ("d.tsv", "p\tq\tm\tn", {"anchor_column": "1", "positive_column": "0", "negative_columns": ("2", "3")}),
    ],
)
def test_negatives_may_be_columns_or_a_list(name, text, flags, tmp_path):
    (tmp_path / name).write_text(text)
    rows = read_rows(Args(**flags), Source(str(tmp_path / name), header=False if flags else None))
    assert [*map(json.loads, rows["texts"])] == [["q", "p", "m", "n"]]


def test_a_special_tokens_string_stays_text(tmp_path):
    rows, base = [{"query": "ba </s> be", "positive": "da"}], save_base(tmp_path)
    ends = [list(tokenized(base, rows, control_strings=how)["input_ids"][0]).count(2) for how in ("auto", "tokens")]
    assert ends == [2, 3]


def test_datasets_mix_with_columns_of_their_own(tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [{"q": row["positive"], "a": row["query"]} for row in SEARCHES])
    datasets = {"other": {"data_path": str(other), "anchor_column": "q", "positive_column": "a"}}
    flags = one_step(save_base(tmp_path / "base"), tmp_path) | {"datasets": json.dumps(datasets), "eval_fraction": 0.3}
    train(EMBED, flags)
    assert {"eval_other/loss", "eval_data/loss"} <= json.loads((tmp_path / "run/results.json").read_text()).keys()
    assert re.search(
        rf"<s>{SEARCHES[0]['positive']}</s>\n +<s>", train(EMBED, flags | {"preview": True, "eval_fraction": 0})
    )


def test_steps_without_any_negative_stop_the_run(tmp_path):
    flags = one_step(save_base(tmp_path / "base"), tmp_path) | {"global_batch_size": 1}
    write_jsonl(flags["data_path"], ROWS[-5:])
    assert "A step needs a negative" in refused(EMBED, flags, ranks=3)  # one rank has only a filler


def test_the_sample_is_learnt(tmp_path):
    flags = {"output_dir": tmp_path, "max_steps": 40, "scratch_width": 32, "scratch_layers": 1, "learning_rate": 1e-2}
    train(EMBED, flags | {"mixed_precision": "no", "eval_on_start": True})
    (_, first), (_, last) = logged(tmp_path, "eval_recall_at_10")
    assert first < 0.3 and last > 0.7


def test_the_walk_through_runs_and_quotes_the_recipe(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/own-data.md").read_text(encoding="utf-8")
    script, *quoted = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    source = {line.strip() for line in EMBED.read_text(encoding="utf-8").splitlines()}
    assert quoted and {line.strip() for line in "".join(quoted).splitlines()} <= source

    monkeypatch.chdir(tmp_path)
    save_base(tmp_path / "my-model")
    write_jsonl(
        tmp_path / "faq.jsonl", [{"Question": text, "answers": [f" {B} "], "id": 1} for text in (A, A, "", A, A)]
    )
    exec(script, {})
    summary = "3 rows, 1 dropped for an empty text (fields not used: 'id')"
    assert capsys.readouterr().out.splitlines() == [summary, A, B, "[5]"]
