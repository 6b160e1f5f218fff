"""Whether ordinary text has a space between a prefill and an answer.

The wrong spelling is one that the model would never write, so its score means nothing. Where
ordinary text has both spellings, the result is None, and the user must choose.
"""

from collections.abc import Callable

import regex

_LOOKBACK = 2000  # How far back, in characters, a quote or an emphasis may have opened.
_QUOTE_PAIRS = ["„“", "‚‘", "“”", "‘’", "«»", "»«", "‹›"]

_QUOTE = "[\"'“”‘’«»„‚‹›]"
_PAIRED = rf'"""|{_QUOTE}|\*+|_+|`+|~~|\$+'
_CLITIC = r"(s|t|d|m|re|ll|ve)\b"
_WORD_END = r"[\p{L}\p{M}\p{N}]"
_NUMBER = r"[\d.,/]*\d[.%]?$"
_LINE_START = r"(^|\n)\s*"
_OPERATOR = r"[-=<>|&+−±*/×÷·^~≈≠≤≥→←⇒–—]"
_OPERAND = r"(\d|[)\]]|\b[b-zA-HJ-Z])"
_SIGN = r"([-−+±~</]|</|--|~/)"
_BEFORE_A_TERM = r"(?i:\b(is|are|was|were|be|equals|the|an?|of|to|in|at|by|and|or|use))"
_UNSPACED_SCRIPT = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\p{Yi}\u3000-\u30ff\uff00-\uff9f]"
)

Rule = tuple[str, str, bool | None]
"""Patterns for the prefill's end and the answer's start, and whether a space comes between.

The first rule that matches decides. In the examples, ¦ marks the end of the prefill.
"""

_NEVER_SPACED: list[Rule] = [
    (rf"\s|{_UNSPACED_SCRIPT}", "", False),  # 答案是¦A
    ("", rf"\s|(?=\p{{P}}){_UNSPACED_SCRIPT}", False),  # Paris¦。
    (rf"{_UNSPACED_SCRIPT}\S*", _UNSPACED_SCRIPT, False),  # 它是GPT¦模型
    ("[^:]", rf"\p{{Pe}}|</|[”’](?!\w)|['’]{_CLITIC}", False),  # (B¦)  It¦'s
    ("[^:]", r"[.,;:!?…%‰°™®²³،؟।]+(?![\w.(-])|[,;]", False),  # Paris¦.  but not is¦ .5
]
_AFTER_CLOSING_MARK: list[Rule] = [
    (r"\w['’]", _CLITIC, False),  # 'It'¦s
    (r"\$", r"\d", False),  # $5-$¦10
    (rf"{_OPERAND} \*", "", True),  # *x *¦ 3
    (r"\s(\*+|_+|`+|~~)", "", False),  # After a space, it opens another emphasis.
]
_RULES: list[Rule] = [
    # After a word or a number.
    (_BEFORE_A_TERM, "", True),  # is¦ -x
    (r"\d \d+", r"\d", True),  # 1 2 3¦ 4
    (r"\d{4}", r"\d{2}", None),  # 1999¦2000
    (r"\d", r"[.:/–-]?\d|(st|nd|rd|th|s)\b|°", False),  # 19¦45  4¦th
    (_WORD_END, r"/[^\W\d]|[-_][^\W\d]$", None),  # yes¦/no
    (_WORD_END, r"[-_][^\W\d]|\.\p{Ll}", False),  # well¦-known  example¦.com
    (_WORD_END, "", True),
    # After a quote that closes nothing.
    (r"\w['’]", _CLITIC, False),  # It'¦s
    (r"\b((?i:[cdjlmnst]|qu|o|dell|all|un)|[fbr])['’]", "", False),  # l'¦eau  f'¦Hello
    (r"""[^\W_]'|[”’]|\d\"""", "", True),  # dogs'¦ bowl  12"¦ long
    (_QUOTE, "", False),
    # After punctuation.
    (r"(://|\bwww\.|\w@\w)\S*(?<![,;)\]>])", "", False),  # https://example.¦com
    (r"\d\.|(?i:^|\b(is|was|be|at|about|around|until) |[:=(] ?)(\d+:)+", _NUMBER, False),  # 3.¦14
    (r"(?i:\b(question|answer|step|option|problem|item|part|example|q|a)) ?\d+:", "", True),
    (r"\b([01]?\d|2[0-4]):", r"[0-5]\d$", None),  # out of 10:¦10, which may be a time
    (r"\d,[\d.]*\d,", _NUMBER, False),  # 1,2,¦3
    (r"(?<!\d, [\d.]*)\d,", rf"(?={_NUMBER})\d{{3}}(?!\d)", False),  # 1,¦000
    (r"(^| )\.|::", "", False),  # std::¦vector
    ("[.,:;!?…]", "(?!//)", True),
    # After Markdown that closes nothing.
    (rf"{_LINE_START}\*", "", None),  # A bullet, or an emphasis.
    (rf"{_OPERAND} \*", "", True),  # 2 *¦ 3
    (rf"{_OPERAND} \*\*+", r"\d", None),  # A power, or an emphasis.
    (r"[*_`:]|~~", "", False),  # is **¦Yes
    # After an operator, a sign or a bullet.
    (r"\p{L}\+\+?", r"[^\W\d]{2}", True),  # C++¦ is
    (rf"(?!{_OPERATOR})\S{_OPERATOR}+", "", False),  # x=¦5
    (rf"{_OPERAND} {_SIGN}", "", True),  # 5 -¦ 3
    (rf"{_LINE_START}[-+]", _NUMBER, False),  # -¦5
    (rf"{_LINE_START}[-+]", "", True),  # -¦ Paris
    (r"\s[-+]", r"[^\W\d]{2}", True),  # France -¦ Paris
    (rf"\p{{L}}(?<!{_BEFORE_A_TERM})\s[-+]", r"\p{Lu}", True),  # Grade -¦ A
    (r"\s[-+]", r"(?!\.?\d)", None),  # ls -¦l
    (rf"\p{{L}}(?<!{_BEFORE_A_TERM})\s([-+</]|--)", "", None),  # Yes /¦No
    (rf"(^|\s){_SIGN}", "", False),  # is -¦5
    (_OPERATOR, "", True),  # x =¦ 5
    # After any other symbol.
    (r"\d ?\p{Sc}+", r"\D", True),  # 5 €¦ each
    (r"[\p{Ps}\p{Sc}¿¡@\\\u2010\u2011√¬∂∇]|\S\p{Sm}", "", False),  # (¦A  $¦5
    (rf"{_LINE_START}##+|\p{{L}}#+", "", True),  # ####¦ 42  C#¦ is
    (rf"{_LINE_START}#", r"\D", True),  # #¦ Paris
    ("#", "", False),  # #¦1
    ("°", r"[CFNSEW]\b", False),  # 30°¦C
]


def has_space(prefill: str, answer: str, is_word: Callable[[str], bool]) -> bool | None:
    """Whether a space comes between the two, or None if ordinary text has both spellings.

    `is_word` tells whether the tokenizer knows some letters as one word.
    """
    prefill = prefill[-_LOOKBACK:]
    if not _apply_rules(_NEVER_SPACED, prefill, answer):
        return False
    mark = regex.match(rf"(?>{_PAIRED})(?![^\W_])", answer)
    if mark and not prefill.endswith(":") and _is_open(prefill, mark[0]):  # **Yes¦**
        return False
    mark = _at_end(_PAIRED, prefill)
    if mark and _is_open(prefill[: mark.start()], mark[0]):  # **Answer:**¦ Yes
        return _apply_rules(_AFTER_CLOSING_MARK, prefill, answer)
    if prefill.endswith(".") and _is_open(prefill, "`"):  # `np.¦array
        return False
    head, tail = _at_end(r"\p{L}+", prefill), regex.match(r"\p{Ll}+", answer)
    if head and tail and not _at_end(_BEFORE_A_TERM, prefill) and is_word(head[0] + tail[0]):
        return None  # Par¦is
    return _apply_rules(_RULES, prefill, answer)


def _apply_rules(rules: list[Rule], prefill: str, answer: str) -> bool | None:
    """The verdict of the first rule that matches. If none does, there is a space."""
    for end, start, is_spaced in rules:
        if _at_end(end, prefill) and regex.match(start, answer):
            return is_spaced
    return True


def _at_end(pattern: str, text: str) -> regex.Match | None:
    return regex.match(pattern, text, regex.REVERSE)


def _is_open(text: str, mark: str) -> bool:
    """Whether `mark` would close a quote, an emphasis or a formula that is open in `text`."""
    if pairs := [pair for pair in _QUOTE_PAIRS if pair[1] == mark]:
        return any(text.count(pair[0]) > text.count(mark) for pair in pairs)
    if mark[0] in '"`':
        return len(regex.findall(rf"(?<![\\`]){mark}(?!`)", text)) % 2 == 1
    # These have other uses, so one opens only at the start of a word, and on this line.
    character = regex.escape(mark[0])
    line = text.rpartition("\n")[2]
    is_open = False
    for match in regex.finditer(rf"(?<!{character}){regex.escape(mark)}(?!{character})", line):
        left, right = line[match.start() - 1 : match.start()], line[match.end() :][:1]
        if is_open:
            is_open = left.isalpha() and right.isalpha()
        else:
            is_open = not left.isalnum() and bool(right.strip())
    return is_open
