"""A closed model behind an OpenAI-compatible endpoint."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas as pd

from credmech.arguments import as_whole
from credmech.endpoints.choices import chosen_answer, normalise
from credmech.endpoints.completions import UNANSWERED
from credmech.endpoints.connection import Connection, Refused, RequestForm
from credmech.endpoints.conversations import Messages, conversation, key_of
from credmech.endpoints.logprobs import Score, log_odds
from credmech.endpoints.settings import EndpointSettings
from credmech.endpoints.unparsed_replies import reread
from credmech.errors import CredmechError
from credmech.prompts import Prompt, Prompts, as_prompts
from credmech.prompts.labels import labels_of, with_labels
from credmech.readouts import LogitDiff, require_fit
from credmech.readouts.readings import signed_answers
from credmech.store.runs import Run, SavedRun
from credmech.store.runs.progress import progress, say

# How the names of saved replies begin: those of `replies`, and those of `measure` on each scale.
_REPLY, _LOGPROBS, _CHOICE = "reply-", "logprobs-", "choice-"
# The notes that tie a folder to one endpoint, and the one that records how it is scored.
_REPLYING, _MEASURING, _SCALE = "endpoint", "endpoint-measure", "endpoint-scale"
# The largest top_logprobs of OpenAI and vLLM, and that of Azure and Alibaba.
TOP_LOGPROBS = (20, 5)
# The longest replies of `measure`. Log-probabilities are read from the first few tokens.
LOGPROBS_TOKENS, CHOICE_TOKENS = 16, 256
# If the two answers have less probability, the model's first token is not its answer.
MIN_MASS = 0.01


@dataclass(frozen=True)
class Endpoint(EndpointSettings):
    """A model to ask over HTTP. Its key is read from the environment, and is never saved.

        run.table("replies", endpoint.replies, prompts, 256, run.saved)
        run.table("scores", endpoint.measure, prompts, cm.LogitDiff("Yes", "No"), run.saved)

    Args:
        url: The API's base, such as "https://api.openai.com/v1".
        name: The model's name there.
        concurrency: Requests in flight at once.
        retries: How often in a row a request is tried again after a rate limit or a failure.
        request: Fields to add to each request, which are never adapted to the model. None takes
            out `temperature`, `max_tokens` or `logprobs`.
        api_key_env: The name of the environment variable that holds the key. Without it, OpenAI
            and `OPENAI_BASE_URL` get `OPENAI_API_KEY`, and any other server gets no key.
    """

    digest_tag = "Endpoint"

    _form: RequestForm = field(default_factory=RequestForm, init=False, repr=False, compare=False)

    def describe(self) -> dict[str, Any]:
        """The fields that can change a reply, for a run's settings."""
        return {"name": self.name, "endpoint": self.url.rstrip("/"), "request": dict(self.request)}

    def content(self) -> dict[str, Any]:
        """What enters a digest: `describe()`, since concurrency and retries change no reply."""
        return self.describe()

    def replies(self, prompts: Prompts, max_tokens: int, run: Run) -> pd.DataFrame:
        """A row for each prompt: `prompt`, `text`, `answer`, `finished`, `thinking` and labels.

        `finish_reason` is the server's, and `sent` has the request's fields as JSON. Where the
        reason is "content_filter" or "tool_calls", the `answer` is missing. Reasoning gets tokens
        on top of `max_tokens`.

        Each reply is saved in `run` as it arrives, and is never asked for again. It is keyed on
        its text and images alone, so a folder takes one endpoint and one `max_tokens`.
        """
        max_tokens = as_whole(max_tokens, "max_tokens", 1)
        conversations = [conversation(prompt) for prompt in as_prompts(prompts)]
        run.note(_REPLYING, lambda: max_tokens, depends_on=[self, max_tokens])
        replies = self._get_replies(_REPLY, conversations, run, max_tokens)
        rows = [{"prompt": n, **_reply_columns(reply)} for n, reply in enumerate(replies)]
        table = pd.DataFrame(rows).astype({"answer": "string"})
        return with_labels(table, labels_of(prompts), "prompt")

    def scoring(
        self, prompt: Prompt, answers: Sequence[str], run: Run
    ) -> Literal["logprobs", "replies"]:
        """The scale of `measure` in this folder, which the first call finds by asking `prompt`.

        It is "logprobs" if the server lists the likeliest tokens and the model begins with one of
        the two `answers`, with no reasoning before it. Under several processes, call it in the
        stage before `measure`.
        """
        (messages,) = map(conversation, as_prompts(prompt))
        _require_two(answers)
        return "logprobs" if self._top_logprobs(messages, answers, run) else "replies"

    def measure(self, prompts: Prompts, readout: LogitDiff, run: Run) -> pd.DataFrame:
        """As `cm.measure`: for each prompt its `score`, `mass`, `reply`, `bound` and labels.

        By log-probabilities, `score` is the log-odds and `mass` the two answers' probability.
        Where the server's list shows only how likely one answer is at most, the score takes that,
        and `bound` is True. The `reply` is a short sample.

        By replies, `score` is +1 or -1 and `mass` is 1 for a reply that gives just one answer.

        Any other row, a blocked one too, has a `score` of NaN and a `mass` of 0. See `scoring`.
        """
        if not isinstance(readout, LogitDiff):
            raise CredmechError(f"An endpoint measures a LogitDiff, not {readout!r:.80}.")
        require_fit(readout, prompts)
        conversations = [conversation(prompt) for prompt in as_prompts(prompts)]
        count = len(conversations)
        answers = [[text for text, _ in signed_answers(readout, n, count)] for n in range(count)]
        for pair in answers:
            _require_two(pair)
        if top := self._top_logprobs(conversations[0], answers[0], run):
            replies = self._get_replies(_LOGPROBS, conversations, run, LOGPROBS_TOKENS, top)
        else:
            replies = self._get_replies(_CHOICE, conversations, run, CHOICE_TOKENS)
        score_reply, rows = _by_logprobs if top else _by_reply, []
        for n, saved in enumerate(replies):
            reply = _reply_columns(saved)["answer"]
            score, mass, bound = Score() if reply is None else score_reply(saved, answers[n])
            rows.append({"prompt": n, "score": score, "mass": mass, "reply": reply, "bound": bound})
        table = pd.DataFrame(rows).astype({"reply": "string"})
        if isinstance(prompts, pd.DataFrame):
            table.index = prompts.index.set_names([None] * prompts.index.nlevels)
        return with_labels(table, labels_of(prompts), "prompt")

    def _top_logprobs(self, messages: Messages, answers: Sequence[str], run: Run) -> int:
        """The `top_logprobs` of this folder's requests; 0 if it is scored by replies."""

        def find() -> dict[str, Any]:
            top, why = self._try_logprobs(messages, answers, run)
            if run.has_note(_SCALE):  # Another process was faster.
                return run.read_note(_SCALE)
            if not top:  # If this fails too, log-probabilities were not what was refused.
                self._get_replies(_CHOICE, [messages], run, CHOICE_TOKENS)
            say(f"Scores are {'log-odds' if top else '+1 or -1, from replies'}: {why}.")
            return {"top_logprobs": top, "why": why}

        run.note(_MEASURING, self.describe, depends_on=[self])
        return run.note(_SCALE, find, depends_on=[self])["top_logprobs"]

    def _try_logprobs(
        self, messages: Messages, answers: Sequence[str], run: Run
    ) -> tuple[int, str]:
        if not self.request.get("logprobs", True):
            return 0, "the request takes out logprobs"
        harmless = [{"role": "user", "content": "Say only {} or {}.".format(*answers)}]
        for top in TOP_LOGPROBS:
            connection = Connection(self, self._form, LOGPROBS_TOKENS, top, trial=True)
            with connection.client, contextlib.suppress(Refused):
                reply = first_reply = connection.ask(messages)
                if first_reply["finish_reason"] in UNANSWERED:
                    reply = connection.ask(harmless)
                if reply["finish_reason"] in UNANSWERED:
                    raise CredmechError(
                        f"{self.url} blocked every prompt or called a tool on it, so there is "
                        "nothing to study. The same command asks again."
                    )
                if why := _why_no_logprobs(reply, answers):
                    return 0, why
                run.write_note(_LOGPROBS + key_of(messages), first_reply)
                return top, "the endpoint gives log-probabilities"
        return 0, "the endpoint refuses log-probabilities"

    def _get_replies(
        self, kind: str, conversations: list[Messages], run: Run, max_tokens: int, top: int = 0
    ) -> list[dict[str, Any]]:
        """Request the replies that are not saved yet, and return all of them."""
        names = [kind + key_of(messages) for messages in conversations]
        pairs = zip(names, conversations, strict=True)
        if missing := {name: messages for name, messages in pairs if not run.has_note(name)}:
            self._fetch(missing, Connection(self, self._form, max_tokens, top), run)
        replies = list(map(run.read_note, names))
        for reply in replies:
            self._form.observe(reply)
        return [reread(reply, self._form.begins_in_thought) for reply in replies]

    def _fetch(self, missing: Mapping[str, Messages], connection: Connection, run: Run) -> None:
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
            progress("asking", len(missing), "requests") as tracker,
        ):
            try:
                for _ in as_completed([pool.submit(ask, name) for name in missing]):
                    tracker.advance(1)
            finally:
                connection.stopped.set()
        # Blocks are saved only once the endpoint is known to let something through.
        blocks_all = bool(blocked) and len(missing) > 1 and not has_replies(run)
        if not blocks_all:
            for name, reply in blocked.items():
                run.write_note(name, reply)
        if errors:
            raise errors[0]
        if blocks_all:
            first = next(iter(blocked.values()))
            cause = first.get("error", "Its content filter ended the replies")
            raise CredmechError(
                f"{self.url} blocked all {len(blocked)} prompts, so there is nothing to study: "
                f"{cause}. The same command asks them again."
            )


def was_asked(run: SavedRun) -> bool:
    """Whether this run has used an endpoint."""
    return run.has_note(_REPLYING) or run.has_note(_MEASURING)


def has_replies(run: SavedRun) -> bool:
    """Whether an endpoint has given this run any reply that it did not block."""
    return any(_unblocked_replies(run))


class ReplyCounts(NamedTuple):
    """Of a run's `replies`, how many `reasoned` first, and how many were `sampled`."""

    replies: int
    reasoned: int
    sampled: int


def count_replies(run: SavedRun) -> ReplyCounts:
    """Count the replies that the endpoint did not block."""
    replies = list(_unblocked_replies(run))
    reasoned = sum(bool(reply.get("reasoned") or reply["thought"]) for reply in replies)
    # Before requests were recorded, only the defaults and the user's fields were sent.
    older = {"temperature": 0, **run.settings.get("model", {}).get("request", {})}
    requests = [reply.get("sent", older) for reply in replies]
    # Log-probabilities are not samples.
    sampled = sum(sent.get("temperature") != 0 and not sent.get("logprobs") for sent in requests)
    return ReplyCounts(len(replies), reasoned, sampled)


def _unblocked_replies(run: SavedRun) -> Iterator[dict[str, Any]]:
    names = (name for name in run.notes if name.startswith((_REPLY, _LOGPROBS, _CHOICE)))
    replies = map(run.read_note, names)
    return (reply for reply in replies if reply.get("finish_reason") != "content_filter")


def _require_two(answers: Sequence[str]) -> None:
    distinct = {normalise(answer) for answer in answers if isinstance(answer, str)} - {""}
    if isinstance(answers, str) or len(answers) != 2 or len(distinct) != 2:
        raise CredmechError(
            f"An endpoint needs two answers that differ in more than case, not {answers!r:.80}."
        )


def _why_no_logprobs(reply: Mapping[str, Any], answers: Sequence[str]) -> str | None:
    """Why a model that replies like this cannot be scored by log-probabilities."""
    if reply["reasoned"]:
        return "the model reasons before it answers"
    if "logprobs" not in reply or len(reply["logprobs"][0]["top"]) < 2:
        return "the endpoint gives no log-probabilities"
    if _by_logprobs(reply, answers).mass < MIN_MASS:
        return "the model does not begin with an answer"
    return None


def _by_logprobs(reply: Mapping[str, Any], answers: Sequence[str]) -> Score:
    return Score() if reply["reasoned"] else log_odds(reply.get("logprobs", []), answers)


def _by_reply(reply: Mapping[str, Any], answers: Sequence[str]) -> Score:
    index = None if reply["thinking"] else chosen_answer(reply["reply"], answers, reply["finished"])
    return Score() if index is None else Score(score=(1.0, -1.0)[index], mass=1.0)


def _reply_columns(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved reply as the columns of `cm.replies`. Older replies lack the last two."""
    reason = saved.get("finish_reason", "")
    return {
        "text": saved["thought"] + saved["reply"],
        "answer": None if reason in UNANSWERED else saved["reply"],
        "finished": saved["finished"],
        "thinking": saved["thinking"],
        "finish_reason": reason,
        "sent": json.dumps(saved["sent"], sort_keys=True) if "sent" in saved else "",
    }
