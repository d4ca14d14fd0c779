"""The peer in `vision_language.py`: transformers.Trainer on the same model and rows, with only answers trained."""

import json
import sys
from functools import partial
from pathlib import Path

from peers import train_and_time
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments


def load_processor(name):
    return AutoProcessor.from_pretrained(name, do_image_splitting=False)


def collate(rows, processor):
    images = [[Image.open(row["image"]).convert("RGB")] if "image" in row else [] for row in rows]
    chats = [
        [
            {"role": "user", "content": [*({"type": "image"} for _ in own), {"type": "text", "text": row["question"]}]},
            {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]},
        ]
        for row, own in zip(rows, images, strict=True)
    ]
    texts = processor.apply_chat_template(chats)
    batch = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
    batch["labels"] = batch["input_ids"].new_full(batch["input_ids"].shape, -100)
    for index, row in enumerate(rows):
        end = int(batch["attention_mask"][index].sum()) - 1  # before the closing line break
        start = end - len(processor.tokenizer(" " + row["answer"])["input_ids"]) - 1
        batch["labels"][index, start:end] = batch["input_ids"][index, start:end]
    return batch


if __name__ == "__main__":
    folder, name, batch_size = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    model.model.vision_model.requires_grad_(False)
    args = TrainingArguments(
        folder / "trainer",
        per_device_train_batch_size=batch_size,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )
    rows = json.loads((folder / "in_order.json").read_text())
    trainer = Trainer(model, args, train_dataset=rows, data_collator=partial(collate, processor=load_processor(name)))
    train_and_time(trainer, lambda batch: batch["attention_mask"].sum(), folder / "peer.json")
