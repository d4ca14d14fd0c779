"""Image files as upright RGB, through pillow."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from rawloop.data.prepare import as_text
from rawloop.errors import UsageError

INLINE = "data:"  # how a picture begins that the row holds itself, in base 64


def as_source(value: Any, where: str) -> str:
    """Return a row's picture as a path or as a data URL; empty if there is none."""
    if isinstance(value, dict):
        if not {"bytes", "path", "url"} & value.keys():
            raise UsageError(f"{where}: an image needs a path, a url or bytes, but has {json.dumps([*value])[:60]}.")
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return f"{INLINE};base64,{base64.b64encode(value).decode()}"
    source = as_text(value, "image", where).removeprefix("file://")
    if source.startswith(("http://", "https://")):
        raise UsageError(f"{where}: the image {source[:60]} is on the web. Download it, and give its path.")
    if "\n" in source and not source.startswith(INLINE):
        raise UsageError(f"{where}: an image's path holds a line break.")
    return source


def read_image(path: Path | str) -> Any:
    """Return the picture as a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    from PIL import Image, ImageOps

    is_inline = isinstance(path, str) and path.startswith(INLINE)
    try:
        with Image.open(io.BytesIO(base64.b64decode(str(path).partition(",")[2])) if is_inline else path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # pillow would clip 16 bits of grey to white
                image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UsageError(
            f"{'an image inside the data' if is_inline else path}: {getattr(error, 'strerror', None) or reason}"
        ) from None
