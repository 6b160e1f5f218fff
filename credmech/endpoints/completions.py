"""Read what an OpenAI-compatible server says: a reply, a block by its filter, or an error."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from credmech.endpoints.logprobs import read_logprobs
from credmech.endpoints.unparsed_replies import split_thought
from credmech.errors import CredmechError

UNANSWERED = {"content_filter": "blocked", "tool_calls": "tool call"}
"""The finish reasons that leave no answer to grade, and what a report calls each."""

# Other names for the API's finish reasons: its own older one, and those of other providers.
_SYNONYMS = {"function_call": "tool_calls", "model_length": "length", "max_tokens": "length"}
_SYNONYMS |= dict.fromkeys(["eos", "eos_token", "end_turn", "stop_sequence"], "stop")
_SYNONYMS |= dict.fromkeys(
    ["refusal", "sensitive", "safety", "recitation", "prohibited_content", "blocklist"],
    "content_filter",
)
# The finish reasons with which OpenRouter, vLLM and DeepSeek give up on a reply.
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
# Azure's and OpenAI's codes, and the words that proxies pass on without the code.
_FILTER_CODES = ("content_filter", "content_policy_violation", "bio_policy", "cyber_policy")
_FILTER_WORDS = re.compile(r"content (management )?(policy|filter)|safety reasons")
_ACCOUNT = re.compile(r"(account|organi[sz]ation|key|access)\b.*(disabled|suspended|terminated)\b")
_FLAGGED = re.compile(r"(prompt|input) was flagged")


@dataclass(frozen=True)
class Failure:
    """A request that got no reply.

    Args:
        status: The HTTP status, or 0 where the connection or the reply broke off.
        names: The error's `code` and `type`.
        retry_after: Seconds that the server asks to wait.
    """

    message: str
    status: int = 0
    names: tuple[str, ...] = ()
    retry_after: float | None = None

    @property
    def is_refusal(self) -> bool:
        """Whether the server finds fault with the request itself."""
        not_allowed = self.status == 403 and "logprobs" in self.message.lower()
        return self.status in (400, 422) or not_allowed

    @property
    def is_passing(self) -> bool:
        """Whether the same request may work later. An exhausted quota is a 429 too."""
        passing = self.status in (0, 408, 409, 429) or self.status >= 500
        return passing and "insufficient_quota" not in self.names

    @property
    def is_block(self) -> bool:
        """Whether a content filter stopped this prompt. A 403 may as well be about the account."""
        said = self.message.lower()
        by_code = any(name in _FILTER_CODES for name in self.names)
        by_words = self.is_refusal and _FILTER_WORDS.search(said)
        return bool(by_code or by_words or _FLAGGED.search(said)) and not _ACCOUNT.search(said)

    def __str__(self) -> str:
        said = self.message[:400].rstrip(".")
        return f"{said} (status {self.status})" if self.status else said


def read_response(
    status: int, headers: Mapping[str, str], text: str, key: str
) -> dict[str, Any] | Failure:
    """The reply as it is saved, or why there is none. An error that quotes `key` loses it."""
    try:
        body = json.loads(text)
    except json.JSONDecodeError:
        body = None
    if isinstance(body, list) and body:  # Gemini's errors come in a list.
        body = body[0]
    fields = body if isinstance(body, dict) else {}
    choice = (fields.get("choices") or [{}])[0]
    wait = _retry_after(headers)

    error = fields.get("error") or choice.get("error")
    if status >= 400 or error or fields.get("object") == "error":
        failure = _failure(error or fields or text, status, wait, key)
        if failure.is_block:
            return _reply("", "content_filter") | {"error": str(failure)}
        # OpenAI's answer where the limit leaves no room even to begin.
        return _reply("", "length") if "output limit was reached" in failure.message else failure
    if "choices" not in fields:
        if body is None and text.lstrip()[:1] in ("", "{"):
            return Failure("Its answer was empty or broke off", retry_after=wait)
        raise CredmechError(
            "The endpoint's answer is not a chat completion. Its URL usually ends in /v1."
        )

    message = choice.get("message") or {}
    said = _text(message.get("content")) or message.get("refusal") or ""
    # Gemini adds the filter's name, as in "content_filter: RECITATION".
    reason = str(choice.get("finish_reason") or "").partition(":")[0].lower()
    reason = _SYNONYMS.get(reason, reason)
    reason = "tool_calls" if message.get("tool_calls") and reason == "stop" else reason
    if reason in _BROKEN_OFF or not (said or reason in ("stop", "length", *UNANSWERED)):
        what = f"ended with the finish reason {reason!r}" if reason else "was missing"
        return Failure(f"The reply in its answer {what}", retry_after=wait)
    details = (fields.get("usage") or {}).get("completion_tokens_details") or {}
    hidden = [
        details.get("reasoning_tokens"),
        *map(message.get, ("reasoning", "reasoning_content")),
    ]
    reply = _reply(said, reason, reasoned=any(hidden))
    logprobs = read_logprobs(choice.get("logprobs"))
    return reply | {"logprobs": logprobs} if logprobs else reply


def _reply(text: str, reason: str, reasoned: bool = False) -> dict[str, Any]:
    thought, answer, is_open = split_thought(text)
    thinking = is_open or (reason == "length" and not answer.strip())
    return {
        "reply": answer.strip(),
        "finished": reason != "length" and reason not in UNANSWERED,
        "thinking": thinking,
        "thought": thought,
        "finish_reason": reason,
        "reasoned": reasoned or thinking or bool(thought),
    }


def _text(content: Any) -> str:
    """`content` is a str, or a list of parts of which some, such as thinking, are not the reply."""
    if not isinstance(content, list):
        return content or ""
    parts = (part if isinstance(part, dict) else {"text": part} for part in content)
    shown = (part for part in parts if part.get("type") not in ("thinking", "reasoning"))
    return "".join(part.get("text") or part.get("refusal") or "" for part in shown)


def _failure(error: Any, status: int, wait: float | None, key: str) -> Failure:
    fields = error if isinstance(error, dict) else {}
    names = tuple(str(fields[name]) for name in ("code", "type") if fields.get(name))
    if status < 400:  # Under a 200, the real status is the error's code, if there is one.
        known = {"rate_limit_exceeded": 429, "invalid_request_error": 400}
        status = next(filter(None, (int(n) if n.isdigit() else known.get(n) for n in names)), 0)
    message = str(fields.get("message") or error)
    return Failure(message.replace(key, "<key>") if key else message, status, names, wait)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, a_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) / a_second
    return None
