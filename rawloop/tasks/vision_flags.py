"""For recipes copied from 0.1. These now live in `rawloop.vision.flags`."""

from rawloop.vision.flags import MODEL_SECTION, DatasetFlags, VisionFlags

__all__ = ["MODEL_SECTION", "DatasetFlags", "VisionFlags"]
