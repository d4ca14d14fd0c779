"""A table of clips, captions and tracks, checked against the video files before training."""

import json
import os
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rawloop.data.cache import Rows
from rawloop.data.columns import Column
from rawloop.data.media import checked_rows, media_folder
from rawloop.data.prepare import as_list, as_text, converted_rows, hold_out
from rawloop.data.records import Source
from rawloop.errors import UsageError
from rawloop.run.flags import data_sources
from rawloop.video.files import measure_video
from rawloop.video.flags import VideoFlags

COLUMNS = {
    "path": Column("", usual=("video_path", "video", "path", "file")),
    "caption": Column("", usual=("Structured_Text_Prompt", "caption", "text", "prompt")),
    **{name: Column(name, name, optional=True) for name in ("valid_duration", "Obj_Info", "Track_Traj")},
    **{name: Column(name, name, optional=True) for name in ("width", "height")},
}


def load_data(args: VideoFlags) -> tuple[Any, Any]:
    """Return the training and evaluation clips (either may be None), and settle `args.use_trajectories`.

    A clip has `file`, `caption`, `start` (its first frame), `frames` (how many follow), `size` and `tracks`.
    """
    folders = args.video_folder, args.eval_video_folder or args.video_folder
    splits = zip(data_sources(args), folders, strict=True)
    stride, counts = args.sample_accelerate_factor, args.train_frame_num_range
    fewest, most = (counts[0] - 1) * stride + 1, (counts[-1] - 1) * (stride + bool(args.faster_motion_prob)) + 1
    train, valid = (source and _read(source, media_folder(source, folder), fewest, most) for source, folder in splits)
    with_tracks = [bool(split["tracks"].lengths().any()) for split in (train, valid) if split]
    if args.use_trajectories is None:  # only the table can give this default, and a run's identity records it
        args.use_trajectories = with_tracks[0]
    if args.use_trajectories and not all(with_tracks):
        raise UsageError("A table has no Track_Traj. Add that column, or give --use_trajectories false.")
    if train and valid is None:
        train, valid = hold_out(train, args.eval_fraction)
    return train, valid


def frames_available(clips: Rows, row: int, stride: int) -> int:
    return -(-int(clips["frames"][row][0]) // stride)


def _read(source: Source, folder: Path, fewest: int, most: int) -> Rows:
    table = converted_rows(source, COLUMNS, _convert, "clips")

    def inspect(row: int, counts: Counter[str]) -> dict[str, Any]:
        path, (start,), (end,) = folder / table["path"][row], table["start"][row], table["end"][row]
        blank: dict[str, Any] = {"frames": [0], "size": [0, 0]}
        try:
            count, *size = measure_video(path, min(end, start + most))
        except UsageError as error:
            return blank | {"fault": "dropped as unreadable", "detail": f"{path}: {error}"}
        if count - start < fewest:
            detail = f"{path}: {max(count - start, 0)} usable frames, and {fewest} are needed"
            return blank | {"fault": "dropped as too short", "detail": detail}
        stated = table["stated_size"][row]  # tracks are in the pixels of the original, which the file may not be
        return {"frames": [count - start], "size": stated if all(stated) else size}

    files = [[folder / path] for path in table["path"]]
    return checked_rows(table, files, inspect, [fewest, most], workers=min(os.cpu_count() or 1, 32))


def _convert(record: dict[str, Any], where: str) -> dict[str, Any] | str:
    """Lists hold one entry for each annotation, of which the first is used. Frames count from valid_duration."""
    path, caption = as_text(record["path"], "video_path", where), record["caption"]
    if not path:
        return "dropped for an empty path"
    if isinstance(caption, list) or (isinstance(caption, str) and caption.lstrip().startswith('["')):
        caption = next(iter(as_list(caption, "caption", where)), "")
    cell = partial(_first_annotation, record, where)
    try:
        first, end = map(int, as_list(record["valid_duration"], "valid_duration", where) or [0, 2**31 - 1])
        skipped = int(cell("Obj_Info")[0][1]) if cell("Obj_Info") else 0
        size = [_pixels(record[name]) for name in ("width", "height")]
        tracks = [np.array(points, float) for points in cell("Track_Traj")]
        if not 0 <= first <= first + skipped < 2**31 or not 0 <= min(size) <= max(size) < 2**16 or end >= 2**31:
            raise ValueError("a number is out of range")
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        layout = "valid_duration [start, end], Obj_Info [[[name, start], ...]], and numbers for sizes and tracks"
        raise error if isinstance(error, UsageError) else UsageError(f"{where}: expected {layout} ({error}).") from None
    if any(points.ndim != 3 or points.shape[2] != 2 for points in tracks):
        raise UsageError(f"{where}: Track_Traj should hold [x, y] for each annotation, object, frame and point.")
    end = max(0, min([end, *(first + len(points) for points in tracks)]))
    tracks_text = json.dumps([points[skipped:].tolist() for points in tracks]) if record["Track_Traj"] else ""
    row = {"path": path, "caption": as_text(caption, "caption", where), "tracks": tracks_text}
    return row | {"start": [first + skipped], "end": [end], "stated_size": size}


def _pixels(value: Any) -> int:
    # pandas writes 1280.0; but 1.280 may have a thousands separator, and 1 would misplace every track.
    if not (whole := re.fullmatch(r"\s*([0-9]+)(\.0)?\s*", str(value or 0))):
        raise ValueError(f"{value!r} is not a whole number of pixels")
    return int(whole[1])


def _first_annotation(record: dict[str, Any], where: str, name: str) -> Any:
    return next(iter(as_list(record[name], name, where)), [])
