"""For each text preset, a few made-up rows in the layout of its dataset."""

KOGPT, AJOUBLUE, GPT2 = "skt/kogpt2-base-v2", "heegyu/ajoublue-gpt2-medium", "openai-community/gpt2"
LABELLED = [{"text": "ba be", "label": 0}, {"text": "bi", "label": 1}]
# Name: the model, length and epochs; rows; and what one of them must look like in the preview.
PRESETS = {
    "nsmc": ((KOGPT, 128, 3), [{"id": 1, "document": "좋다", "label": n} for n in (0, 1)], "좋다 [[positive]]"),
    "klue-ynat": ((KOGPT, 64, 3), [{"guid": "a", "title": "축구", "label": 5}], "축구 [[스포츠]]"),
    "klue-sts": (
        (KOGPT, 64, 3),
        [{"sentence1": "가", "sentence2": "나", "labels": {"label": 4.9, "binary-label": 1}}],
        "1: 가\n2:나 [[positive]]",
    ),
    "news-category-top10": (
        ("FacebookAI/roberta-base", 64, 5),
        [{"headline": "ba", "short_description": "be", "category": "FOOD & DRINK"}],
        "be [[FOOD & DRINK]]",
    ),
    "toxic-sequence-classification": ((GPT2, 128, 5), LABELLED, "bi [[toxic]]"),
    "toxic-token-classification": (
        (GPT2, 128, 5),
        [{"text": "ba be bi", "probability": "{(3, 5): 0.67, (6, 8): 0.33}"}],
        "ba[[non-toxic]] Ġbe[[toxic]] Ġbi[[non-toxic]]",
    ),
    "gpt": ((KOGPT, 1024, 1), [{"input_ids": [1, 67, 68, 69]}], "<s>[[abc]]"),
    "gpt-finetuning": ((AJOUBLUE, 1024, 10), [{"content": " 글 \n"}], "<s>[[글</s>]]"),
    "gpt-lyrics": (
        (AJOUBLUE, 512, 10),
        [{"title": "ba", "artist": "be", "lyrics": "bi\nbo"}],
        "목: ba\n아티스트: be\n가사:\nbi\nbo</s>]]",
    ),
    "koalpaca": (
        ("heegyu/ajoublue-gpt2-base", 256, 5),
        [{"instruction": "ba", "input": "", "output": "bi"}],
        "\n<usr>ba\n[[<sys>bi</s>]]",
    ),
    "gorani": ((AJOUBLUE, 1024, 10), [{"text": "<usr> ba\n<bot> be."}], "\n<usr> ba[[<bot> be.</s>]]"),
    "ctrl": ((GPT2, 256, 10), LABELLED, "[[topic: positive\nbi</s>]]"),
    "dexpert-toxic": ((GPT2, 128, 3), LABELLED, "[[bi]]\n\n4 rows, 4 left out"),
    "dexpert-non-toxic": ((GPT2, 128, 3), LABELLED, "[[ba be]]\n\n4 rows, 4 left out"),
    "director": ((KOGPT, 128, 50), [{"text": "ba", "class": n} for n in (0, 1)], "[[ba</s>]]"),
}
