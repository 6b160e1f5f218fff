"""The positions that an SAE was trained at, and so which cached rows its tools count.

`engine/placing/default_tokens.py` states the rule, and applies it to edits.
"""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.sparse import csr_array
from torch import Tensor

from credmech.activation_cache import is_outsize, outsize_limit
from credmech.activations.shuffling import RowNumbers, prompt_of
from credmech.arguments import is_all
from credmech.engine.placing.default_tokens import default_positions
from credmech.errors import CredmechError
from credmech.positions import At, End, Tokens, at_from_json, is_single, parts_of
from credmech.sae.coder import Coder
from credmech.sae.rows import PromptMask, SiteRows
from credmech.sites import VISION

RowsAt = Literal["all"] | None
"""`at=` for cached activations: all of them, or None for the SAE's own tokens."""
EncodedRows = tuple[RowNumbers, Bool[Tensor, " n"], csr_array]
"""Some rows' numbers, whether each counts, and their `[n, feature]` activations."""

_ROWS_FOR_MEDIAN = 512


def trained_at(metadata: Any) -> At:
    """The training positions, from `credmech_at` or SAELens's `seqpos_slice`; else all."""
    if metadata.credmech_at is not None:
        return at_from_json(metadata.credmech_at)
    window = slice(*metadata.seqpos_slice or [None])
    if window == slice(None):
        return "all"
    # SAELens cuts sequences of one length, so a bound from the end is a fixed position.
    if metadata.context_size and min(window.start or 0, window.stop or 0) < 0:
        return slice(*window.indices(metadata.context_size))
    return window


def skipped_ids(metadata: Any) -> tuple[int, ...]:
    """The token ids that SAELens excluded from training."""
    excluded = metadata.exclude_special_tokens
    return tuple(sorted(map(int, excluded))) if isinstance(excluded, list | tuple) else ()


class RowFilter:
    """Selects the rows of a cache or a store that are the SAE's own tokens.

    Rows that were cached at named positions lose only special tokens and an outsize first one, and
    a prompt's only row always counts. A bare tensor has no token ids, so only first rows can go.
    """

    def __init__(self, metadata: Any, rows: SiteRows, at: RowsAt) -> None:
        if at is not None and not is_all(at):
            raise CredmechError(
                f'Here at= is "all", or None for the SAE\'s own tokens; not {at!r:.80}. '
                "For other positions, cache or collect them."
            )
        self._rows, self.n_counted = rows, 0
        self._counts_all = at is not None or rows.starts[-1] == len(rows.groups)
        if self._counts_all:
            return
        info = rows.token_info
        self._special = {*skipped_ids(metadata), *(info["special_ids"] if info else ())}
        self._image_id = info["image_id"] if info else None
        self._at: At = "all"
        cached_at = info["at"] if info else None
        if cached_at not in (None, metadata.credmech_at) and _is_open_ended(cached_at):
            self._at = trained_at(metadata)
        self._in_image = str(rows.site).startswith(VISION)
        if rows.site == "vision.hook_projected" and self._at == "image":
            self._at = "all"
        self._require_known_positions()
        self._checks_first = not self._in_image and not is_single(self._at)
        later = np.linspace(0, rows.starts[-1] - 1, _ROWS_FOR_MEDIAN).astype(np.int64)
        later = np.setdiff1d(later, rows.starts)
        self._limit = outsize_limit(rows.read(later)) if len(later) else np.inf
        self._last: dict[int, Bool[np.ndarray, "2 row"]] = {}

    def mask(self, numbers: RowNumbers, x: Float[Tensor, "n d"]) -> Bool[Tensor, " n"]:
        """Which rows count. `x` holds the rows with these ascending `numbers`."""
        if self._counts_all:
            return torch.ones(len(x), dtype=torch.bool)
        prompt_of_row = prompt_of(self._rows.starts, numbers)
        prompts, slots = np.unique(prompt_of_row, return_inverse=True)
        flags = self._flags(prompts.tolist())
        firsts = np.cumsum([0, *(of_prompt.shape[1] for of_prompt in flags)])
        columns = firsts[slots] + numbers - self._rows.starts[prompt_of_row]
        counted, is_first = torch.from_numpy(np.concatenate(flags, 1)[:, columns])
        return counted & ~(is_first & is_outsize(x, self._limit))

    def encode(
        self, coder: Coder, prompts: PromptMask | None = None, features: list[int] | None = None
    ) -> Iterator[EncodedRows]:
        """Stream the prompts' features, or only these. They are 0 in rows that do not count."""
        self.n_counted = 0
        for numbers, x in self._rows.chunks(prompts):
            counted, codes = self.mask(numbers, x), coder.encode(x)
            codes = codes if features is None else codes.select(features)
            self.n_counted += int(counted.sum())
            yield numbers, counted, codes.only(counted).nonzero()
        require_some_rows(self.n_counted)

    def _flags(self, prompts: list[int]) -> list[Bool[np.ndarray, "2 row"]]:
        """For each prompt: which rows count by their token, and which is its first token."""
        known = self._last  # A long prompt continues in the next chunk.
        new = [prompt for prompt in prompts if prompt not in known]
        known |= dict(zip(new, map(self._flags_of, self._rows.tokens(new)), strict=True))
        self._last = {prompts[-1]: known[prompts[-1]]}
        return [known[prompt] for prompt in prompts]

    def _flags_of(self, tokens: np.ndarray) -> Bool[np.ndarray, "2 row"]:
        positions, ids = tokens
        by_position = np.full(positions[-1] + 1, -1)
        by_position[positions] = ids
        image = np.flatnonzero(by_position == self._image_id).tolist()
        prompt = Tokens("a cached prompt", tuple(by_position.tolist()), {"image": image})
        special = set() if self._in_image else self._special
        if self._rows.bos and positions[0] == 0 and ids[0] >= 0 and not self._in_image:
            special = {*special, int(ids[0])}  # An older store knows no other special token.
        counted = np.zeros(len(by_position), dtype=bool)
        counted[list(default_positions(prompt, self._at, special))] = True
        return np.stack([counted[positions], (positions == 0) & self._checks_first])

    def _require_known_positions(self) -> None:
        """Raise for spans and image regions, which cached rows do not record."""
        known: set[Any] = {"all", "last"}
        if self._image_id is not None and not self._in_image:
            known |= {"image", End("image")}
        if not all(isinstance(part, int | slice) or part in known for part in parts_of(self._at)):
            raise CredmechError(
                f"This SAE was trained at={self._at!r:.80}, and these activations do not say which "
                'of their rows those are. Take them at those positions, or give at="all".'
            )


def require_some_rows(n_counted: int) -> None:
    """Raise if a `RowFilter` left no row."""
    if not n_counted:
        raise CredmechError(
            "These activations have none of the tokens that this SAE was trained on, but only "
            'special or other ones. at="all" takes them as they are.'
        )


def _is_open_ended(saved_at: Any) -> bool:
    """Whether these positions run without a gap to the prompt's last token."""
    at = at_from_json(saved_at)
    return at == "all" or (isinstance(at, slice) and at.stop is None and at.step in (None, 1))
