"""A closed model behind an OpenAI-compatible endpoint."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import pandas as pd

from credmech.errors import CredmechError
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import labels_of, with_labels
from credmech.store.files import json_digest
from credmech.store.progress import progress
from credmech.store.runs import Run, SavedRun
from credmech.study.completions import UNANSWERED
from credmech.study.connection import KEY_VARIABLE, Connection, Messages, RequestForm

_REPLY = "reply-"


@dataclass(frozen=True)
class Endpoint:
    """A model to ask over HTTP. The key is read from `OPENAI_API_KEY`, and is never saved.

        run.table("replies", endpoint.replies, prompts, 256, run.saved)

    Args:
        url: The API's base, such as "https://api.openai.com/v1".
        name: The model's name there.
        concurrency: Requests in flight at once.
        retries: How often in a row a request is tried again after a rate limit or a failure.
        request: Fields to add to each request, which are never adapted to the model. None takes
            out `temperature` or `max_tokens`.
    """

    url: str
    name: str
    concurrency: int = 4
    retries: int = 6
    request: Mapping[str, Any] = field(default_factory=dict)
    _form: RequestForm = field(default_factory=RequestForm, init=False, repr=False, compare=False)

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
        if self.retries < 0:
            raise CredmechError(f"The retries must be 0 or more, not {self.retries}.")

    def describe(self) -> dict[str, Any]:
        """What can change a reply, for a run's settings."""
        return {"name": self.name, "endpoint": self.url.rstrip("/"), "request": dict(self.request)}

    def content(self) -> dict[str, Any]:
        """For a digest. How fast and how often it is asked changes no reply."""
        return self.describe()

    def replies(self, prompts: Prompts, max_tokens: int, run: Run) -> pd.DataFrame:
        """A row for each prompt: `prompt`, `text`, `answer`, `finished`, `thinking` and labels.

        `finish_reason` is the server's, and `sent` has the request's fields as JSON. Where the
        reason is "content_filter" or "tool_calls", the `answer` is missing. Reasoning gets tokens
        on top of `max_tokens`.

        Each reply is saved in `run` as it arrives, and is never asked for again. It is known by
        its conversation alone, so a folder takes one endpoint and one `max_tokens`.
        """
        conversations = [_conversation(prompt) for prompt in as_prompts(prompts)]
        run.note("endpoint", lambda: max_tokens, depends_on=[self, max_tokens])
        names = [_REPLY + json_digest(messages) for messages in conversations]
        pairs = zip(names, conversations, strict=True)
        if missing := {name: messages for name, messages in pairs if not run.has_note(name)}:
            self._ask(missing, max_tokens, run)
        rows = [{"prompt": n, **_cells(run.read_note(name))} for n, name in enumerate(names)]
        table = pd.DataFrame(rows).astype({"answer": "string"})
        return with_labels(table, labels_of(prompts), "prompt")

    def _ask(self, missing: Mapping[str, Messages], max_tokens: int, run: Run) -> None:
        connection = Connection(self, self._form, max_tokens)
        blocked: dict[str, dict[str, Any]] = {}
        errors: list[Exception] = []

        def ask(name: str) -> None:
            if connection.stopped.is_set():
                return
            try:
                reply = connection.ask(missing[name])
                if reply["finish_reason"] == "content_filter":
                    blocked[name] = reply
                else:
                    run.write_note(name, reply)
            except Exception as error:
                errors.append(error)
                connection.stopped.set()

        with (
            connection.client,
            ThreadPoolExecutor(self.concurrency) as pool,
            progress("asking", len(missing), "requests") as asked,
        ):
            try:
                for _ in as_completed([pool.submit(ask, name) for name in missing]):
                    asked.advance(1)
            finally:
                connection.stopped.set()
        # Blocks are saved only once the endpoint is known to let something through.
        blocks_all = bool(blocked) and len(missing) > 1 and not has_replies(run)
        for name, reply in {} if blocks_all else blocked.items():
            run.write_note(name, reply)
        if errors:
            raise errors[0]
        if blocks_all:
            said = next(iter(blocked.values())).get("error", "Its content filter ended the replies")
            raise CredmechError(
                f"{self.url} blocked all {len(blocked)} prompts, so there is nothing to study: "
                f"{said}. The same command asks them again."
            )


def has_replies(run: SavedRun) -> bool:
    """Whether an endpoint has given this run any reply that it did not block."""
    saved = (run.read_note(name) for name in run.notes if name.startswith(_REPLY))
    return any(reply.get("finish_reason") != "content_filter" for reply in saved)


def _conversation(prompt: Prompt) -> Messages:
    """The messages, each with its text as one str. Saved replies are known by their digest."""
    messages = prompt.messages()
    if not prompt.chat or prompt.images() or messages[-1]["role"] == "assistant":
        raise CredmechError("An endpoint takes a chat Prompt, with no image and no prefill.")
    for message in messages:
        message["content"] = "".join(part["text"] for part in message["content"])
    return messages


def _cells(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved reply under the names of `cm.replies`. Older ones lack the last two."""
    reason = saved.get("finish_reason", "")
    return {
        "text": saved["thought"] + saved["reply"],
        "answer": None if reason in UNANSWERED else saved["reply"],
        "finished": saved["finished"],
        "thinking": saved["thinking"],
        "finish_reason": reason,
        "sent": json.dumps(saved["sent"], sort_keys=True) if "sent" in saved else "",
    }
