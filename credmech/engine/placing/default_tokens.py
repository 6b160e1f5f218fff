"""The tokens that an SAE's tools act on when they are given no `at`. This is the one rule:

1. the positions that the SAE was trained at,
2. less special tokens, which SAELens's evaluation leaves alone too,
3. less a first token with an outsize norm: an attention sink, without which a model breaks.

An SAE of one position, such as the last, acts there whatever the token. Images have neither kind.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from credmech.activation_cache import is_outsize, outsize_limit
from credmech.edits import Edit
from credmech.edits.ops import Map, Op, Ranks, Shaped
from credmech.engine.rows import PlacedEdit
from credmech.errors import CredmechError
from credmech.model.core import Model
from credmech.model.text.encoded import Encoded
from credmech.positions import At, Tokens, is_single
from credmech.sites import VISION, Site
from credmech.special_tokens import special_ids


def default_positions(
    tokens: Tokens, trained_at: At, special: Collection[int], reply: int = 0
) -> Sequence[int]:
    """Steps 1 and 2. A reply's tokens are not known before it is made, so none is special."""
    n = len(tokens.ids)
    if is_single(trained_at):
        return tokens.positions(trained_at)
    if isinstance(trained_at, slice):
        goes_on = trained_at.stop is None and (trained_at.start or 0) >= 0
        positions: Sequence[int] = sorted(range(n + reply if goes_on else n)[trained_at])
    else:
        positions = tokens.positions(trained_at, reply)
    return [p for p in positions if p >= n or tokens.ids[p] not in special]


class DefaultTokens:
    """Applies the rule to the edits that have `skipped_ids`, and leaves other edits as they are."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # Rows share work where they hold the very same operation.
        self._unless_outsize = cache(_UnlessOutsize)
        self._special = cache(lambda skipped: {*special_ids(model.tokenizer), *skipped})
        self.limit = cache(self._limit)

    def positions(self, edit: Edit, prompt: Encoded, reply: int) -> Sequence[int]:
        """The positions of an edit, with the first token still among them."""
        if edit.skipped_ids is None:
            return prompt.positions_in(edit.site, edit.at, reply)
        try:
            if edit.site.kind.startswith(VISION):
                return prompt.positions_in(edit.site, edit.at, reply)
            return default_positions(prompt, edit.at, self._special(edit.skipped_ids), reply)
        except CredmechError as error:
            raise CredmechError(
                f"{error} The SAE at {edit.site} was trained at={edit.at!r:.80}, and acts there "
                'unless it is given another at=, such as "all".'
            ) from error

    def guards_first(self, edit: Edit, positions: Sequence[int]) -> bool:
        """Whether those positions begin with a first token that is left alone if it is outsize."""
        if edit.skipped_ids is None or edit.site.kind.startswith(VISION) or is_single(edit.at):
            return False
        return 0 in positions[:1]

    def split(self, edit: Edit, placed: PlacedEdit) -> list[PlacedEdit]:
        """The placed edit, split in two if its first token is skipped when that is outsize."""
        if not self.guards_first(edit, placed.positions):
            return [placed]
        guarded = self._unless_outsize(placed.op, self.limit(placed.site))
        first = replace(placed, positions=[0], op=guarded)
        rest = placed.positions[1:]
        return [first, replace(placed, positions=rest)] if rest else [first]

    def _limit(self, site: Site) -> float:
        """An operation sees no other token, so the later tokens are those of the model's probe."""
        with self._model.anatomy.locked():
            return outsize_limit(self._model.anatomy.example(site)[1:])


@dataclass(frozen=True, eq=False, repr=False)
class _UnlessOutsize(Op):
    """`op` on the rows that are no longer than `limit`."""

    digest_tag = "UnlessOutsize"

    op: Op
    limit: float

    def __call__(self, rows: Shaped, ranks: Ranks) -> Shaped:
        spared = is_outsize(rows, self.limit).view(-1, *[1] * (rows.ndim - 1))
        return torch.where(spared, rows, self.op(rows, ranks))

    @property
    def function(self) -> Map | None:
        return self.op.function
