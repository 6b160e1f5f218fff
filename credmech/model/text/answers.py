"""The tokens with which an answer follows a prompt."""

from functools import lru_cache, partial
from typing import Any

from credmech.errors import CredmechError
from credmech.model.text.spacing import has_space


class AnswerTokenizer:
    """Tokenizes answers in context, since SentencePiece gives lone text a leading space."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        newline = ["\n"] if "\n" in tokenizer.decode(self._encode("a\nb")) else []
        self._fallback_contexts = [*newline, "0", "a"]
        spaced = self._encode("a 0")
        # The tokens of a space on its own, which most tokenizers have before a digit.
        self.space = tuple(spaced[len(self._encode("a")) : -1])
        self._tokenize = lru_cache(maxsize=4096)(self._tokenize_uncached)
        self._has_space = lru_cache(maxsize=4096)(partial(has_space, is_word=self._is_word))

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
        before = self._encode(tail)
        return self._encode(tail + answer)[: len(before)] == before

    def _is_word(self, text: str) -> bool:
        return len(self._encode(f"a {text}")) == len(self._encode("a")) + 1

    def _tokenize_uncached(self, tail: str, answer: str, n_tokens: int) -> tuple[int, ...]:
        """`n_tokens` is only a cache key, which changes when tokens are added."""
        # Where the answer would merge with the prompt's last token, use another context.
        context = next((c for c in (tail, *self._fallback_contexts) if self.keeps(c, answer)), "")
        ids = tuple(self._encode(context + answer)[len(self._encode(context)) :])
        unknown = self.tokenizer.unk_token
        if not ids or (self.tokenizer.unk_token_id in ids and unknown not in answer):
            raise CredmechError(f"The tokenizer cannot spell the answer {answer!r}.")
        return ids

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]
