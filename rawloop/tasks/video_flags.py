"""For recipes copied from 0.1. These now live in `rawloop.video.flags`."""

from rawloop.video.flags import VideoFlags

__all__ = ["VideoFlags"]
