"""Pages or text: which one a model is shown, and what a report calls its parts."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import credmech as cm
from credmech.report import Excerpt, Picture
from credmech.studies.brand.materials import Materials
from credmech.study import Endpoint


@dataclass(frozen=True)
class Words:
    """What a report calls a stimulus, the line with the outlet's name, a style and a score."""

    page: str
    masthead: str
    skin: str
    unit: str

    @classmethod
    def of(cls, medium: str, scoring: str = "logprobs") -> Words:
        """The words for a medium. `scoring` is "replies" if an endpoint gives no probabilities."""
        unit = "reply points" if scoring == "replies" else "log-odds"
        if medium == "text":
            return cls("text", "source line", "layout", unit)
        return cls("page", "masthead", "skin", unit)


def for_model(materials: Materials, model: cm.Model | Endpoint) -> Materials:
    """The materials in their medium. By default only a local model that sees images gets pages."""
    sees_images = isinstance(model, cm.Model) and model.sees_images
    medium = materials.medium or ("pages" if sees_images else "text")
    require_medium(model, medium)
    return materials.in_medium(medium)


def require_medium(model: cm.Model | Endpoint, medium: str) -> None:
    """Refuse pages for a model that cannot see them."""
    if medium == "pages" and isinstance(model, cm.Model) and not model.sees_images:
        raise cm.CredmechError(
            f"{model.name} is a text-only model, and cannot see pages. Use --medium text, which "
            'in Python is materials.in_medium("text").'
        )


def takes_chat(model: cm.Model | Endpoint) -> bool:
    """Whether the model is asked in a chat turn, and not in raw text."""
    return isinstance(model, Endpoint) or model.has_chat_template


def sample(page: Path, caption: str) -> Picture | Excerpt:
    """A saved page or text, as an item of a report's gallery."""
    if page.suffix != ".txt":
        return Picture(page, caption)
    try:
        return Excerpt(page.read_text("utf-8"), caption)
    except (OSError, UnicodeDecodeError) as error:
        raise cm.CredmechError(f"Cannot read the page {page}: {error}") from error
