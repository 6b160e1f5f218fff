"""Get one reply from an endpoint: fit the request to the model, and outwait what will pass."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from credmech.endpoints.completions import UNANSWERED, Failure, read_response
from credmech.endpoints.conversations import Messages, data_url, on_the_wire
from credmech.endpoints.credentials import HOW_TO_NAME_A_KEY, api_key, request_headers
from credmech.endpoints.unparsed_replies import began_in_thought, may_be_thought, reread
from credmech.errors import CredmechError
from credmech.store.runs import progress

if TYPE_CHECKING:
    from credmech.endpoints.endpoint import Endpoint

# Tokens for reasoning, on top of the reply's. OpenAI advises the larger. The smaller is tried
# first, since a request's limit can count against the rate limit whether it is used or not.
REASONING_TOKENS = (4_000, 25_000)
# Seconds. Six tries outwait a limit per minute twice over, or a failure for half a minute.
FIRST_WAIT_AT_A_LIMIT, FIRST_WAIT_AT_A_FAILURE, LONGEST_BACKOFF = 2, 0.5, 60
LONGEST_RETRY_AFTER = 300
_LIMITS = ("max_tokens", "max_completion_tokens")
_UNSUPPORTED = re.compile("unsupported|not supported", re.IGNORECASE)
_TOP_P = re.compile("top.?p", re.IGNORECASE)
_SAMPLING = re.compile(f"temperature|{_TOP_P.pattern}", re.IGNORECASE)
# Some servers give log-probabilities after temperature and top-p. These leave the model's own.
_AS_THE_MODEL_GIVES = {"logprobs": True, "temperature": 1, "top_p": 1}
# The questions about one page come one after another.
_IMAGES_KEPT = 8


class Refused(CredmechError):
    """The endpoint will not take a request of this form."""


@dataclass
class RequestForm:
    """What the model has shown that it needs. Every later request has it.

    `begins_in_thought` is whether its template opens a thought, which the server then passes on
    as the reply's text. It is None until a reply has shown that.
    """

    limit: str = "max_tokens"
    takes_temperature: bool = True
    takes_top_p: bool = True
    reasoning_tokens: int = 0
    begins_in_thought: bool | None = None

    def learn(self, worked: "RequestForm") -> None:
        """Take over what a request needed, once it has worked: an error may only quote a field."""
        if self.limit == "max_tokens" and worked.limit != self.limit:
            self.limit = worked.limit
            progress.say(f"The model refuses max_tokens, so it gets {self.limit}.")
        if self.takes_temperature and not worked.takes_temperature:
            self.takes_temperature = False
            progress.say("The model refuses temperature 0, so its replies are sampled.")
        self.takes_top_p &= worked.takes_top_p
        if worked.reasoning_tokens > self.reasoning_tokens:
            self.reasoning_tokens = worked.reasoning_tokens
            progress.say(f"The model gets {self.reasoning_tokens:,} more tokens, for reasoning.")

    def observe(self, reply: Mapping[str, Any]) -> None:
        """Take note of whether a reply began within a thought."""
        if began_in_thought(reply["thought"]):
            self.begins_in_thought = True
        elif reply["finished"] and self.begins_in_thought is None:
            self.begins_in_thought = False


class Connection:
    """Many threads may ask at once. Setting `stopped` ends their waits.

    Args:
        top_logprobs: How many tokens to have listed at each token of a reply, or 0.
        trial: Whether a reply may lack that list. Otherwise it is a failure, and is asked again.
    """

    def __init__(
        self,
        endpoint: "Endpoint",
        form: RequestForm,
        max_tokens: int,
        top_logprobs: int = 0,
        trial: bool = False,
    ) -> None:
        try:
            import openai
        except ImportError as error:
            raise CredmechError(
                "An endpoint needs the openai package. In your clone: pip install -e '.[endpoint]'"
            ) from error

        self.endpoint, self.form, self.max_tokens = endpoint, form, max_tokens
        self.top_logprobs, self.trial = top_logprobs, trial
        self.stopped = threading.Event()
        self._url_of: Callable[[Any], str] = functools.lru_cache(_IMAGES_KEPT)(data_url)
        self._key, self._replies = api_key(endpoint.url, endpoint.api_key_env), 0
        # A server of the user's own needs no key, but the client insists on one. The client's own
        # retries would miss errors under a 200, and cannot tell a quota from a rate limit.
        self.client = openai.OpenAI(
            base_url=endpoint.url, api_key=self._key or "none", max_retries=0
        )
        self._headers = request_headers(self.client, endpoint.url, endpoint.api_key_env)

    def ask(self, messages: Messages) -> dict[str, Any]:
        """The reply, with the fields that were `sent`.

        One that reasoning left no room for is asked again with more, unless the user set the limit.
        """
        messages = on_the_wire(messages, self._url_of)
        reply, form = self._fitted(messages, replace(self.form))
        if reply["finish_reason"] not in UNANSWERED:
            self.form.learn(form)
        if self.top_logprobs or not self._sets_the_limit:
            return reply
        if self.form.begins_in_thought is None and may_be_thought(reply):
            reply, form = self._retry_longer_to_detect_thought(messages, reply, form)
        for room in REASONING_TOKENS:
            starved = reply["finish_reason"] == "length" and reply["reasoned"]
            if starved and room > form.reasoning_tokens:
                try:
                    reply, form = self._fitted(messages, replace(form, reasoning_tokens=room))
                except Refused:  # It is more than the model's context.
                    break
        if reply["finished"]:
            self.form.learn(form)
        return reply

    def _retry_longer_to_detect_thought(
        self, messages: Messages, reply: dict[str, Any], form: RequestForm
    ) -> tuple[dict[str, Any], RequestForm]:
        """Only its end tells a long answer from a thought. A long answer stays as it was cut."""
        with contextlib.suppress(Refused):
            longer = self._fitted(messages, replace(form, reasoning_tokens=REASONING_TOKENS[0]))
            if self.form.begins_in_thought:
                return longer
        if self.form.begins_in_thought is None:
            self.form.begins_in_thought = False
        return reply, form

    @property
    def _sets_the_limit(self) -> bool:
        return not any(name in self.endpoint.request for name in _LIMITS)

    def _fitted(self, messages: Messages, form: RequestForm) -> tuple[dict[str, Any], RequestForm]:
        """The reply, and the form that got it. A field of ours that is refused gives way."""
        ours = {"temperature": 0}
        if self.top_logprobs:
            ours = {**_AS_THE_MODEL_GIVES, "top_logprobs": self.top_logprobs}
        if not form.takes_temperature:
            del ours["temperature"]
        if not form.takes_top_p:
            ours.pop("top_p", None)
        if self._sets_the_limit:
            ours[form.limit] = self.max_tokens + form.reasoning_tokens
        fields = {**ours, **self.endpoint.request}
        if not fields.get("logprobs"):  # Servers refuse the one without the other.
            fields.pop("top_logprobs", None)
        sent = {name: value for name, value in fields.items() if value is not None}
        found = self._patiently(messages, sent)
        if not isinstance(found, Failure):
            self.form.observe(found)
            return reread(found, self.form.begins_in_thought) | {"sent": sent}, form

        said = f"{self.endpoint.url} gave no reply: {found}. Replies so far are saved."
        if found.status in (401, 403) and not (self._key or found.is_refusal):
            raise CredmechError(f"{said} It was sent no key. {HOW_TO_NAME_A_KEY}.")
        if not found.is_refusal:
            raise CredmechError(f"{said} The same command asks for the rest.")
        named = {name for name in ours.keys() - self.endpoint.request if name in found.message}
        if "max_tokens" in named and _UNSUPPORTED.search(found.message):
            room = max(form.reasoning_tokens, REASONING_TOKENS[0])
            form = replace(form, limit="max_completion_tokens", reasoning_tokens=room)
        elif "top_p" in ours.keys() - self.endpoint.request and _SAMPLING.search(found.message):
            # Some servers take only one of the two, and it is the temperature that matters.
            form = replace(form, takes_top_p=False)
        elif "temperature" in named and not ("top_p" in sent and _TOP_P.search(found.message)):
            form = replace(form, takes_temperature=False)
        else:
            raise Refused(said)
        return self._fitted(messages, form)

    def _patiently(self, messages: Messages, sent: dict[str, Any]) -> dict[str, Any] | Failure:
        tries = 0
        while isinstance(found := self._send(messages, sent), Failure):
            if not found.is_passing or tries == self.endpoint.retries:
                return found
            limited, replies = found.status == 429, self._replies
            first = FIRST_WAIT_AT_A_LIMIT if limited else FIRST_WAIT_AT_A_FAILURE
            seconds = found.retry_after or min(first * 2**tries, LONGEST_BACKOFF)
            if seconds > LONGEST_RETRY_AFTER:
                return Failure(f"{found}, and it asks to wait {progress.duration(seconds)}")
            if seconds >= progress.LOG_AFTER:
                progress.say(f"Waiting {progress.duration(seconds)}: {found}.")
            if self._wait(seconds):
                return found
            # While other threads get through a rate limit, it is not one that never lifts.
            tries = 0 if limited and self._replies > replies else tries + 1
        self._replies += 1
        return found

    def _wait(self, seconds: float) -> bool:
        """Say whether the wait was cut short."""
        return self.stopped.wait(seconds)

    def _send(self, messages: Messages, sent: dict[str, Any]) -> dict[str, Any] | Failure:
        import openai

        try:
            response = self.client.chat.completions.with_raw_response.create(
                model=self.endpoint.name,
                messages=messages,  # type: ignore[arg-type]
                extra_body=sent,
                extra_headers=self._headers,
            ).http_response
        except openai.APIStatusError as error:
            response = error.response
        except openai.OpenAIError as error:
            return Failure(str(error))
        found = read_response(response.status_code, response.headers, response.text, self._key)
        if isinstance(found, Failure) or self.trial or not self.top_logprobs:
            return found
        has_no_answer = found["finish_reason"] in UNANSWERED or not found["reply"]
        if "logprobs" in found or found["reasoned"] or has_no_answer:
            return found
        return Failure(
            "Its answer lacks the log-probabilities that this run is scored by. If it routes "
            "among providers, name one with --request in a new folder"
        )
