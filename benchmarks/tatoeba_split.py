"""Split Tatoeba's English-Chinese pairs so that 500 English sentences, with all their translations, are held out.

python benchmarks/tatoeba_split.py cmn.txt FOLDER
"""

import json
import random
import sys
from pathlib import Path

pairs = [line.split("\t")[:2] for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()]
held_out = set(random.Random(0).sample(sorted({english for english, _ in pairs}), 500))
folder = Path(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)
for name, wanted in (("train", False), ("test", True)):
    lines = [json.dumps({"zh": zh, "en": en}) + "\n" for en, zh in pairs if (en in held_out) == wanted]
    (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    print(f"{folder / name}.jsonl: {len(lines)} pairs")
