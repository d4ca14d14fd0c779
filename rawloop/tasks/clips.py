"""For recipes copied from 0.1. The functions in `rawloop.video` take plain values instead of the settings."""

from rawloop import video
from rawloop.data.cache import Rows
from rawloop.video import VideoFlags, load_data

__all__ = ["load_data", "preview"]


def preview(clips: Rows, args: VideoFlags) -> None:
    video.preview(clips, video.clip_format(args, video.read_rules(args)))
