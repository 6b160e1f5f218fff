"""A text's tokens, and which of them hold which characters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from typing import Any

from credmech.errors import CredmechError

Offsets = list[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class TokenizedText:
    """`text_ids` has one placeholder for each image, which the model's `ids` have expanded.

    Args:
        special: Whether the tokenizer added its special tokens.
        known_offsets: The characters of each of `text_ids`. By default they are found on first use.
        sources: For each of `ids`, its index before `with_tokens`, to look up its token type.
    """

    tokenizer: Any
    text: str
    special: bool
    text_ids: list[int]
    ids: list[int]
    known_offsets: Offsets | None = None
    sources: list[int] | None = None

    @cached_property
    def offsets(self) -> Offsets:
        options = {"add_special_tokens": self.special, "return_offsets_mapping": True}
        return self.known_offsets or self.tokenizer(self.text, **options)["offset_mapping"]

    def tokens_over(self, characters: slice, what: str) -> range:
        """The positions in `ids` of the tokens that overlap some characters."""
        first, last = characters.start, characters.stop
        overlapping = [
            index
            for index, (start, end) in enumerate(self.offsets)
            # A token that is only a space can have an empty range, just after that space.
            if (start < last and end > first) or first < start == end < last
        ]
        if not overlapping:
            raise CredmechError(f"There is no token in {what}.")
        return self._among_images(range(overlapping[0], overlapping[-1] + 1), what)

    def with_tokens(
        self, ids: Sequence[int], pieces: Sequence[str], start: int, inside: slice, what: str
    ) -> "TokenizedText":
        """The same text, tokenized as `ids` wherever those spell the characters `inside`.

        `pieces` spells `ids`, and would begin at the character `start`. The white space around
        `inside` counts where it agrees. A token that reaches out of all that stays as it is.
        """
        agreeing = self._agreeing("".join(pieces), start, inside)
        bounds = list(accumulate(map(len, pieces), initial=start))
        n_new_before = {bound: index for index, bound in reversed(list(enumerate(bounds)))}
        n_old_before = {end: index + 1 for index, (_, end) in enumerate(self.offsets)}
        shared = [b for b in sorted(n_new_before) if b in n_old_before and b in agreeing]
        if len(shared) < 2:
            return self
        # A boundary that falls between the bytes of one character spoils the text.
        for first, last in product(shared[:2], shared[:-3:-1]):
            new = range(n_new_before[first], n_new_before[last])
            old = range(n_old_before[first], n_old_before[last])
            new_ids = list(ids[new.start : new.stop])
            text_ids = _replaced(self.text_ids, old, new_ids)
            if new and self.tokenizer.decode(text_ids) == self.tokenizer.decode(self.text_ids):
                break
        else:
            raise CredmechError(f"The token_ids of {what} do not spell its text in this chat.")
        offsets = [(bounds[n], max(bounds[n + 1], bounds[n] + 1)) for n in new]
        in_ids, sources = self._among_images(old, what), self.sources or list(range(len(self.ids)))
        return replace(
            self,
            text_ids=text_ids,
            ids=_replaced(self.ids, in_ids, new_ids),
            known_offsets=_replaced(self.offsets, old, offsets),
            sources=_replaced(sources, in_ids, [sources[in_ids.start]] * len(new)),
        )

    def _agreeing(self, reply: str, start: int, inside: slice) -> range:
        """The boundaries in and around `inside` between which the text is a reply's at `start`."""
        first, last = max(inside.start, start), inside.stop
        lowest, highest = max(start, 0), min(start + len(reply), len(self.text))
        while first > lowest and self.text[first - 1] == reply[first - 1 - start]:
            first -= 1
        while last < highest and self.text[last] == reply[last - start]:
            last += 1
        return range(first, last + 1)

    def _among_images(self, tokens: range, what: str) -> range:
        """Where some of `text_ids` lie in `ids`."""
        first, stop, n_added = tokens.start, tokens.stop, len(self.ids) - len(self.text_ids)
        if self.ids[first + n_added :] == self.text_ids[first:]:
            return range(first + n_added, stop + n_added)
        if self.ids[:stop] == self.text_ids[:stop]:
            return tokens
        # Between images, it is the same occurrence of those tokens, if expanding adds none.
        run = self.text_ids[first:stop]
        in_text, in_ids = _starts(run, self.text_ids), _starts(run, self.ids)
        if len(in_text) != len(in_ids):
            raise CredmechError(f"Cannot place {what} among its images.")
        start = in_ids[in_text.index(first)]
        return range(start, start + len(run))


def _starts(run: list[int], ids: list[int]) -> list[int]:
    return [n for n, token in enumerate(ids) if token == run[0] and ids[n : n + len(run)] == run]


def _replaced(items: list[Any], old: range, new: list[Any]) -> list[Any]:
    return [*items[: old.start], *new, *items[old.stop :]]
