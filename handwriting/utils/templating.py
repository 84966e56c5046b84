"""Jinja rendering, and data URLs for self-contained HTML reports."""

import base64
from typing import Any

import cv2
import jinja2
import numpy as np


def build_data_url(image_format: str, content: bytes) -> str:
    """Return a data URL for an encoded image. `image_format` is a MIME subtype, such as "jpeg"."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def build_png_url(gray: np.ndarray) -> str:
    """Return a data URL for a (height, width) uint8 image."""
    return build_data_url("png", cv2.imencode(".png", gray)[1].tobytes())


def render_template(package: str, template: str, **context: Any) -> str:
    """Render a template of `package`. HTML templates escape their values, and may extend "page.html.jinja"."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in (package, "handwriting.utils")])
    environment = jinja2.Environment(loader=loader, autoescape=".html" in template, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(context)
