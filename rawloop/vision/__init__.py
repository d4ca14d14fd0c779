"""Mixed datasets of images and text, and the models that read them. The recipe needs the `vision` extra."""

from rawloop.data.mixing import Tally
from rawloop.vision.batches import Mix, collate, pack_mixed
from rawloop.vision.datasets import load_data, preview
from rawloop.vision.evaluation import answer_row, metric_names, sample_answers, score
from rawloop.vision.flags import MODEL_SECTION, DatasetFlags, VisionFlags
from rawloop.vision.model import load_model, param_groups

__all__ = [
    "MODEL_SECTION",
    "DatasetFlags",
    "Mix",
    "Tally",
    "VisionFlags",
    "answer_row",
    "collate",
    "load_data",
    "load_model",
    "metric_names",
    "pack_mixed",
    "param_groups",
    "preview",
    "sample_answers",
    "score",
]
