"""Point tracks drawn as a video. A track is one object's `(frames, points, 2)` array of x and y."""

import colorsys
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

BLUR_TAPS, BLUR_SIGMA = 45, 3.0
REFERENCE_HEIGHT = 384


def object_colour(index: int) -> tuple[int, ...]:
    """Steps of the golden ratio around the colour wheel keep any number of objects apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 1, 1))


def draw_tracks(
    tracks: Sequence[np.ndarray], count: int, *, original: Sequence[int], size: tuple[int, int], dot_radius: float
) -> np.ndarray:
    """Return `count` white frames of `size` with a blurred square at each point. Both sizes are width, then height."""
    from PIL import Image, ImageDraw

    width, height = map(int, original)
    half = int(dot_radius * height / REFERENCE_HEIGHT)
    frames = []
    for frame in range(count):
        canvas = Image.new("RGB", (width, height), "white")
        draw = ImageDraw.Draw(canvas)
        for index, track in enumerate(tracks):
            for x, y in track[frame]:
                if 0 <= x < width and 0 <= y < height:
                    draw.rectangle([int(x) - half, int(y) - half, int(x) + half, int(y) + half], object_colour(index))
        frames.append(_blur(np.array(canvas.resize(size, Image.Resampling.BICUBIC))))
    return np.stack(frames)


def overlay(frames: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Return the frames with a drawn trajectory laid over them, its white being transparent."""
    white = drawn.min(-1, keepdims=True).astype(np.float32)
    return (frames * white / 255 + drawn - white).round().clip(0, 255).astype(np.uint8)


def _blur(frame: np.ndarray) -> np.ndarray:
    kernel = torch.exp(-((torch.arange(BLUR_TAPS) - BLUR_TAPS // 2) ** 2) / (2 * BLUR_SIGMA**2))
    kernel = (kernel / kernel.sum()).expand(3, 1, 1, -1)
    image = F.pad(torch.from_numpy(frame).permute(2, 0, 1)[None].float(), [BLUR_TAPS // 2] * 4, mode="replicate")
    image = F.conv2d(F.conv2d(image, kernel, groups=3), kernel.transpose(2, 3), groups=3)
    return image[0].permute(1, 2, 0).round().clamp(0, 255).byte().numpy()
