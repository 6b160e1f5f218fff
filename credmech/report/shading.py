"""Replies as text that is shaded by the values recorded for its tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from credmech.report.page import html_templates

_BLUE, _RED = "33, 102, 172", "178, 24, 43"
_OPACITY = 0.6
"""At the largest value. Text stays readable on it, in a light theme and in a dark one."""


def shaded_html(replies: Mapping[str, Any]) -> str:
    """Each recorded name's replies under their captions, all on that name's one scale."""
    sections = []
    for name in dict.fromkeys(name for reply in replies.values() for name in reply.recorded):
        shown = {caption: reply for caption, reply in replies.items() if name in reply.recorded}
        values = np.concatenate([reply.recorded[name] for reply in shown.values()])
        low, high = values.min(initial=0), values.max(initial=0)
        # A probability keeps its own scale, so that a quiet probe looks quiet.
        limit = 1.0 if low >= 0 and high <= 1 else max(-low, high)
        texts = {
            caption: [
                (token, value, _colour(value / limit))
                for token, value in zip(reply.tokens, reply.recorded[name].tolist(), strict=True)
            ]
            for caption, reply in shown.items()
        }
        ends = [-limit, 0, limit] if low < 0 else [0, limit]
        sections.append((name, [(end, _colour(end / limit)) for end in ends], texts))
    return (
        html_templates("credmech.report").get_template("shading.html.j2").render(sections=sections)
    )


def _colour(share: float) -> str:
    return f"rgba({_RED if share < 0 else _BLUE}, {_OPACITY * abs(share):.2f})"
