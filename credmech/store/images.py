"""Images as text, for pages, requests and JSON."""

import base64
import io
from typing import Any

from PIL import Image


def to_base64(image: Image.Image, file_format: str = "png", **options: Any) -> str:
    """The image's file in base64. `options` are those of Pillow's writer for that format."""
    image.save(file := io.BytesIO(), file_format, **options)
    return base64.b64encode(file.getvalue()).decode()
