"""Make a folder one run's own, so that two runs never write to the same one."""

import fcntl
import os
import time
from pathlib import Path

from rawloop.checkpoint.run_folder import LOCK, MARK, MARK_TEXT, OUTPUTS, is_run_folder, list_checkpoints
from rawloop.errors import UsageError, say
from rawloop.folders import write_atomically

_held: dict[Path, int] = {}  # this process's open lock files


def lock_folder(folder: Path) -> None:
    """Lock the folder until `unlock_folder`, or until this process ends, however it ends."""
    unlock_folder(folder)  # in a notebook, an earlier run of this process may have failed while holding it
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [*filter(os.path.lexists, map(folder.joinpath, [*OUTPUTS, MARK])), *list_checkpoints(folder).values()]
        if taken and not is_run_folder(folder):
            raise UsageError(f"--output_dir holds {taken[0]}, which rawloop did not write. Use another folder.")
        descriptor = _held[folder.resolve()] = os.open(folder / LOCK, os.O_WRONLY | os.O_CREAT, 0o666)
    except OSError as error:
        raise UsageError(f"--output_dir: cannot write to {folder}: {error.strerror}.") from None
    _wait_for(descriptor, folder)
    if not (folder / MARK).exists():
        write_atomically(folder / MARK, MARK_TEXT)


def _wait_for(descriptor: int, folder: Path) -> None:
    for _ in range(30):  # a run that was just killed may take a moment to let go
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.1)
        except OSError as error:
            return say(f"Cannot lock {folder} ({error.strerror}): make sure that no other run uses it.")
    raise UsageError(f"--output_dir {folder} is in use by another run. Stop that one, or use another folder.")


def unlock_folder(folder: Path) -> None:
    if (descriptor := _held.pop(folder.resolve(), None)) is not None:
        os.close(descriptor)
