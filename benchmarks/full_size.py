"""Peak memory of a random model of mBART-50's shape: three steps and a save, then a resume, a step and the export.

It runs with and without --save_in_background, which keeps a copy of the checkpoint in host memory.

python benchmarks/full_size.py newstest2019-ref.zho-CN.txt newstest2019-src.eng.txt
"""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import recipe_command, run_process
from translation import files_in, prepare

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    prepare(folder, sys.argv[1], sys.argv[2], width=1024, layers=12, vocabulary=250_054)
    for background in (True, False):
        shutil.rmtree(folder / "run", ignore_errors=True)
        for what, flags in (("three steps and a save", {"stop_after_step": 3}), ("resume to the end", {})):
            flags |= files_in(folder) | {"max_steps": 4, "save_total_limit": 1, "save_in_background": background}
            usage = run_process(recipe_command("mbart_translate.py", folder, flags))
            print(f"{background=}, {what}: peak {usage['peak_gb']:.1f} GB, {usage['wall_seconds']:.0f} s", flush=True)
