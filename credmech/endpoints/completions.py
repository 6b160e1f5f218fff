"""Parse an OpenAI-compatible server's response: a reply, a block by its filter, or an error."""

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
_ABORTED = ("error", "abort", "insufficient_system_resource")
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
        """Whether the server rejects the request's fields or messages."""
        not_allowed = self.status == 403 and "logprobs" in self.message.lower()
        return self.status in (400, 422) or not_allowed

    @property
    def is_transient(self) -> bool:
        """Whether the same request may work later. An exhausted quota is a 429 too."""
        transient = self.status in (0, 408, 409, 429) or self.status >= 500
        return transient and "insufficient_quota" not in self.names

    @property
    def is_block(self) -> bool:
        """Whether a content filter stopped this prompt. A 403 may as well be about the account."""
        text = self.message.lower()
        by_code = any(name in _FILTER_CODES for name in self.names)
        by_words = self.is_refusal and _FILTER_WORDS.search(text)
        return bool(by_code or by_words or _FLAGGED.search(text)) and not _ACCOUNT.search(text)

    def __str__(self) -> str:
        message = self.message[:400].rstrip(".")
        return f"{message} (status {self.status})" if self.status else message


def read_response(
    status: int, headers: Mapping[str, str], text: str, key: str
) -> dict[str, Any] | Failure:
    """The reply in the form that is saved, or a `Failure`, with `key` redacted in its message."""
    try:
        body = json.loads(text)
    except json.JSONDecodeError:
        body = None
    if isinstance(body, list) and body:  # Gemini's errors come in a list.
        body = body[0]
    fields = body if isinstance(body, dict) else {}
    choice = (fields.get("choices") or [{}])[0]
    retry_after = headers.get("retry-after", "")
    wait = float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else None

    error = fields.get("error") or choice.get("error")
    if status >= 400 or error or fields.get("object") == "error":
        failure = _parse_error(error or fields or text, status, wait, key)
        if failure.is_block:
            return _saved_reply("", "content_filter") | {"error": str(failure)}
        # OpenAI sends this error if the token limit ends a reply before it begins.
        if "output limit was reached" in failure.message:
            return _saved_reply("", "length")
        return failure
    if "choices" not in fields:
        if body is None and text.lstrip()[:1] in ("", "{"):
            return Failure("Its answer was empty or broke off", retry_after=wait)
        raise CredmechError(
            "The endpoint's answer is not a chat completion. Its URL usually ends in /v1."
        )

    message = choice.get("message") or {}
    content = _reply_text(message.get("content")) or message.get("refusal") or ""
    # Gemini adds the filter's name, as in "content_filter: RECITATION".
    reason = str(choice.get("finish_reason") or "").partition(":")[0].lower()
    reason = _SYNONYMS.get(reason, reason)
    reason = "tool_calls" if message.get("tool_calls") and reason == "stop" else reason
    if reason in _ABORTED or not (content or reason in ("stop", "length", *UNANSWERED)):
        what = f"ended with the finish reason {reason!r}" if reason else "was missing"
        return Failure(f"The reply in its answer {what}", retry_after=wait)
    details = (fields.get("usage") or {}).get("completion_tokens_details") or {}
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    reply = _saved_reply(content, reason, bool(reasoning or details.get("reasoning_tokens")))
    logprobs = read_logprobs(choice.get("logprobs"))
    return reply | {"logprobs": logprobs} if logprobs else reply


def _saved_reply(text: str, reason: str, reasoned: bool = False) -> dict[str, Any]:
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


def _reply_text(content: Any) -> str:
    """`content` is a str, or a list of parts of which some, such as thinking, are not the reply."""
    if not isinstance(content, list):
        return content or ""
    parts = (part if isinstance(part, dict) else {"text": part} for part in content)
    shown = (part for part in parts if part.get("type") not in ("thinking", "reasoning"))
    return "".join(part.get("text") or part.get("refusal") or "" for part in shown)


def _parse_error(error: Any, status: int, wait: float | None, key: str) -> Failure:
    fields = error if isinstance(error, dict) else {}
    names = tuple(str(fields[name]) for name in ("code", "type") if fields.get(name))
    if status < 400:  # Under a 200, the real status is the error's code, if there is one.
        known = {"rate_limit_exceeded": 429, "invalid_request_error": 400}
        status = next(filter(None, (int(n) if n.isdigit() else known.get(n) for n in names)), 0)
    message = str(fields.get("message") or error)
    return Failure(message.replace(key, "<key>") if key else message, status, names, wait)
