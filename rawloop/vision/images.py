"""Image files as upright RGB, through pillow."""

from pathlib import Path
from typing import Any

import numpy as np

from rawloop.errors import UsageError


def read_image(path: Path) -> Any:
    """Return the picture as a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # pillow would clip 16 bits of grey to white
                image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or reason}") from None
