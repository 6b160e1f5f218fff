"""The tokens with which an answer follows a prompt."""

from functools import lru_cache
from typing import Any

from credmech.errors import CredmechError
from credmech.model.text.spacing import has_space


class AnswerTokenizer:
    """Tokenizes answers in context, since SentencePiece gives lone text a leading space."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        newline = ["\n"] if "\n" in tokenizer.decode(self._bare("a\nb")) else []
        self._stand_ins = [*newline, "0", "a"]
        spaced = self._bare("a 0")
        # The tokens of a space that joins nothing, as most tokenizers have before a digit.
        self.space = tuple(spaced[len(self._bare("a")) : -1])
        self._tokenize = lru_cache(maxsize=4096)(self._tokenize_anew)
        self._has_space = lru_cache(maxsize=4096)(self._has_space_anew)

    def ids(self, tail: str, answer: str) -> tuple[int, ...]:
        """The tokens of `answer`, taken literally, after a text that ends in `tail`."""
        return self._tokenize(tail, answer, len(self.tokenizer))

    def after_prefill(self, prefill: str, answer: str, label: str) -> str:
        """The answer with the leading space that ordinary text would give it, if any."""
        bare = answer.lstrip(" ")
        spaced = self._has_space(prefill, bare)
        if spaced is None and answer == bare:
            raise CredmechError(
                f"Cannot tell whether a space comes between the prefill of {label}, which ends in "
                f"{prefill[-20:]!r}, and the answer {answer!r}. For a space, end the prefill with "
                f"one. For none, move {prefill.split()[-1][-20:]!r} from the prefill to the start "
                "of each answer."
            )
        return bare if spaced is False else f" {bare}"

    def keeps(self, tail: str, answer: str) -> bool:
        """Whether the tokens of `tail` stay as they are when the answer is written after it."""
        before = self._bare(tail)
        return self._bare(tail + answer)[: len(before)] == before

    def _has_space_anew(self, prefill: str, answer: str) -> bool | None:
        def is_word(text: str) -> bool:
            return len(self._bare(f"a {text}")) == len(self._bare("a")) + 1

        return has_space(prefill, answer, is_word)

    def _tokenize_anew(self, tail: str, answer: str, n_tokens: int) -> tuple[int, ...]:
        """`n_tokens` keeps the cache from outlasting a change to the vocabulary."""
        # Where the answer would merge with the prompt's last token, another context stands in.
        context = next((c for c in (tail, *self._stand_ins) if self.keeps(c, answer)), "")
        ids = tuple(self._bare(context + answer)[len(self._bare(context)) :])
        unknown = self.tokenizer.unk_token
        if not ids or (self.tokenizer.unk_token_id in ids and unknown not in answer):
            raise CredmechError(f"The tokenizer cannot spell the answer {answer!r}.")
        return ids

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]
