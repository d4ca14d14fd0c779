"""Video files, through av. Frames are `(count, height, width, 3)` bytes."""

from itertools import islice
from pathlib import Path

import numpy as np

from rawloop.errors import UsageError


def measure_video(path: Path, limit: int) -> tuple[int, int, int]:
    """Decode up to `limit` frames, and return their count, width and height. Raise `UsageError` if that fails."""
    import av

    try:
        # A file object, so that a name from a table is never taken for an address or an ffmpeg protocol.
        with path.open("rb") as file, av.open(file, "r") as container:
            sizes = [(frame.width, frame.height) for frame in islice(container.decode(video=0), limit)]
        return len(sizes), *sizes[0]
    except (av.FFmpegError, OSError, IndexError, ValueError) as error:
        raise UsageError(getattr(error, "strerror", None) or "no video in it") from None


def read_frames(path: Path, wanted: range, height: int, width: int) -> np.ndarray:
    """Return the wanted frames at this size. Decoding ends at the last one, and no other is converted.

    It starts from the first frame all the same: a seek goes by time, which in many files does not tell the frame.
    """
    import av

    try:
        with path.open("rb") as file, av.open(file, "r") as container:
            chosen = islice(container.decode(video=0), wanted.start, wanted[-1] + 1, wanted.step)
            frames = [frame.reformat(width, height, "rgb24", interpolation="BICUBIC").to_ndarray() for frame in chosen]
    except (av.FFmpegError, OSError) as error:
        raise UsageError(f"Cannot read {path} any more: {error.strerror}.") from None
    if len(frames) < len(wanted):
        raise UsageError(f"{path} has become shorter since the run began.")
    return np.stack(frames)


def write_mp4(path: Path, frames: np.ndarray, fps: int = 8) -> None:
    import av

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate=fps, options={"crf": "12", "threads": "1"})
            stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
            container.mux(stream.encode())
    except OSError as error:
        raise UsageError(f"Could not write {path}: {error.strerror}.") from None
