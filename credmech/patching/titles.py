"""Kinds of site in words, for the titles of figures."""

from credmech.sites import Site

_NOUNS = {
    "vision.projected": "the projected image tokens",
    "embed": "the embeddings",
    "resid_pre": "the residual stream before each layer",
    "resid_mid": "the residual stream after attention",
    "resid_post": "the residual stream after each layer",
    "attn_out": "each attention layer's output",
    "mlp_out": "each MLP's output",
    "post": "MLP neurons",
    "q": "query",
    "k": "key",
    "v": "value",
    "rot_q": "rotated query",
    "rot_k": "rotated key",
    "attn_scores": "scores",
    "z": "output",
    "result": "output",
}


def describe_site(kind: str, *, each_head: bool) -> str:
    """A phrase such as "each attention head's output". A kind without one keeps its name."""
    site = Site(kind, 0)
    words = _NOUNS.get(site.spec.name, site.spec.name)
    if site.spec.by_head:
        words = f"each attention head's {words}" if each_head else f"attention heads' {words}"
    return f"{words} in the image encoder" if site.in_encoder else words
