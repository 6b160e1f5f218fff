"""A closed model behind an OpenAI-compatible endpoint."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import pandas as pd

from credmech.errors import CredmechError
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import labels_of, with_labels
from credmech.store.files import json_digest
from credmech.store.runs import Run

KEY_VARIABLE = "OPENAI_API_KEY"

Messages = Sequence[Mapping[str, Any]]


class Refused(CredmechError):
    """The endpoint will not take a request of this form."""


@dataclass(frozen=True)
class Endpoint:
    """A model to ask over HTTP. The key is read from `OPENAI_API_KEY`, and is never saved.

        run.table("replies", endpoint.replies, prompts, 256, run.saved)

    Args:
        url: The API's base, such as "https://api.openai.com/v1".
        name: The model's name there.
        concurrency: Requests in flight at once.
        retries: How often the client tries again after a rate limit or a failure.
        request: Fields to add to each request. None takes out `temperature` or `max_tokens`.
    """

    url: str
    name: str
    concurrency: int = 4
    retries: int = 6
    request: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if "@" in parts.netloc or parts.query:
            raise CredmechError(
                f"The endpoint's URL is saved with the run, so it may hold no login and no query. "
                f"Put the key in {KEY_VARIABLE}."
            )
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise CredmechError(f"The endpoint must be an http or https URL, not {self.url!r}.")
        if self.concurrency < 1:
            raise CredmechError(f"The concurrency must be at least 1, not {self.concurrency}.")

    def describe(self) -> dict[str, Any]:
        """What can change a reply, for a run's settings."""
        return {"name": self.name, "endpoint": self.url.rstrip("/"), "request": dict(self.request)}

    def content(self) -> dict[str, Any]:
        """For a digest. How fast and how often it is asked changes no reply."""
        return self.describe()

    def replies(self, prompts: Prompts, max_tokens: int, run: Run) -> pd.DataFrame:
        """A row for each prompt: `prompt`, `text`, `answer`, `finished`, `thinking` and labels.

        Each reply is saved in `run` as it arrives, and is never asked for again. It is known by
        its conversation alone, so a folder takes one endpoint and one `max_tokens`.
        """
        conversations = [_conversation(prompt) for prompt in as_prompts(prompts)]
        run.note("endpoint", lambda: max_tokens, depends_on=[self, max_tokens])
        rows = [
            {"prompt": index, **_cells(reply)}
            for index, reply in enumerate(self._ask(conversations, max_tokens, run))
        ]
        return with_labels(pd.DataFrame(rows), labels_of(prompts), "prompt")

    def _ask(
        self, conversations: Sequence[Messages], max_tokens: int, run: Run
    ) -> list[dict[str, Any]]:
        try:
            import openai
        except ImportError as error:
            raise CredmechError(
                "An endpoint needs the openai package. In your clone: pip install -e '.[endpoint]'"
            ) from error

        key = os.environ.get(KEY_VARIABLE, "").strip()
        fields = {"temperature": 0, "max_tokens": max_tokens, **self.request}
        body = {name: value for name, value in fields.items() if value is not None}
        failed = threading.Event()

        def ask(messages: Messages) -> dict[str, Any]:
            completion = client.chat.completions.create(
                model=self.name, messages=[_on_the_wire(m) for m in messages], extra_body=body
            )
            return _reply(completion)

        def saved(digest: str) -> dict[str, Any]:
            if failed.is_set():
                return {}
            try:
                return run.note(f"reply-{digest}", lambda: ask(distinct[digest]), depends_on=())
            except Exception:
                failed.set()
                raise

        digests = [json_digest(messages) for messages in conversations]
        distinct = dict(zip(digests, conversations, strict=True))
        # A server of the user's own needs no key, but the client insists on one.
        client = openai.OpenAI(base_url=self.url, api_key=key or "none", max_retries=self.retries)
        try:
            with client, ThreadPoolExecutor(self.concurrency) as pool:
                found = dict(zip(distinct, pool.map(saved, distinct), strict=True))
        except openai.OpenAIError as error:
            said = str(error).replace(key, "<key>") if key else str(error)
            refused = isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError)
            raise (Refused if refused else CredmechError)(
                f"{self.url} gave no reply: {said[:400].rstrip('.')}. Replies so far are saved."
            ) from None  # The client's own error may quote the key.
        return [found[digest] for digest in digests]


def _conversation(prompt: Prompt) -> Messages:
    """The messages, each with its text as one str. Saved replies are known by their digest."""
    messages = prompt.messages()
    if not prompt.chat or prompt.images() or messages[-1]["role"] == "assistant":
        raise CredmechError("An endpoint takes a chat Prompt, with no image and no prefill.")
    for message in messages:
        message["content"] = "".join(part["text"] for part in message["content"])
    return messages


def _cells(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved reply under the names of `cm.replies`."""
    return {
        "text": saved["thought"] + saved["reply"],
        "answer": saved["reply"],
        "finished": saved["finished"],
        "thinking": saved["thinking"],
    }


def _on_the_wire(message: Mapping[str, Any]) -> Any:
    """Chat templates take a tool call's arguments as a mapping, and the API takes them as JSON."""
    if "tool_calls" not in message:
        return dict(message)
    (call,) = message["tool_calls"]
    function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}
    return {**message, "tool_calls": [{**call, "function": function}]}


def _reply(completion: Any) -> dict[str, Any]:
    choices = getattr(completion, "choices", None)
    if choices is None:
        raise CredmechError(
            "The endpoint's answer is not a chat completion. Its URL usually ends in /v1."
        )
    message = choices[0].message if choices else None
    text = (message and (message.content or message.refusal)) or ""
    cut = bool(choices) and choices[0].finish_reason == "length"
    answer, opened, _ = text.rpartition("</think>")[2].partition("<think>")
    return {
        "reply": answer.strip(),
        "finished": not cut,
        "thinking": bool(opened) or (cut and not answer.strip()),
        "thought": text.removesuffix(answer),
    }
