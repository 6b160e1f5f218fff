"""Get one reply from an endpoint: adapt the request to the model, and retry transient errors.

The openai client's own retries are off. They miss errors that come with status 200, retry an
exhausted quota, and back off too briefly for a limit per minute.
"""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from credmech.endpoints.completions import UNANSWERED, Failure, read_response
from credmech.endpoints.conversations import Messages, data_url, to_api_format
from credmech.endpoints.credentials import HOW_TO_NAME_A_KEY, api_key, request_headers
from credmech.endpoints.settings import EndpointSettings
from credmech.endpoints.unparsed_replies import began_in_thought, may_be_thought, reread
from credmech.errors import CredmechError
from credmech.store.runs import progress

# Tokens for reasoning, on top of the reply's. OpenAI advises the larger. The smaller is tried
# first, since a request's limit can count against the rate limit whether it is used or not.
REASONING_TOKENS = (4_000, 25_000)
# Seconds, doubled at each retry. Six wait two minutes at a rate limit, or 30 s at a failure.
RATE_LIMIT_BACKOFF, FAILURE_BACKOFF, MAX_BACKOFF = 2, 0.5, 60
MAX_RETRY_AFTER = 300
_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens")
_UNSUPPORTED = re.compile("unsupported|not supported", re.IGNORECASE)
_TOP_P = re.compile("top.?p", re.IGNORECASE)
_SAMPLING = re.compile(f"temperature|{_TOP_P.pattern}", re.IGNORECASE)
# Some servers give log-probabilities after temperature and top-p. These leave the model's own.
_LOGPROBS_FIELDS = {"logprobs": True, "temperature": 1, "top_p": 1}
# A small cache of encoded images is enough: the prompts about one image come in a row.
_IMAGE_CACHE_SIZE = 8


class Refused(CredmechError):
    """The endpoint rejects this request, and would reject it again."""


@dataclass
class RequestForm:
    """The request fields that the model has been found to need, used in every later request.

    `begins_in_thought` is whether its template opens a thought, which the server then passes on as
    the reply's text. It is None until a reply has shown that.
    """

    limit: str = "max_tokens"
    takes_temperature: bool = True
    takes_top_p: bool = True
    reasoning_tokens: int = 0
    begins_in_thought: bool | None = None

    def learn(self, worked: "RequestForm") -> None:
        """Adopt the form of a request that succeeded. An error alone may only quote a field."""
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
    """A client that many threads may use at once. Setting `stopped` ends their waits.

    Args:
        top_logprobs: How many likeliest tokens to request at each position of a reply, or 0.
        trial: Whether a reply may lack that list. Otherwise it is a failure, and is asked again.
    """

    def __init__(
        self,
        endpoint: EndpointSettings,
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
        self._url_of: Callable[[Any], str] = functools.lru_cache(_IMAGE_CACHE_SIZE)(data_url)
        self._key, self._n_replies = api_key(endpoint.url, endpoint.api_key_env), 0
        # A server of the user's own needs no key, but the client insists on one.
        self.client = openai.OpenAI(
            base_url=endpoint.url, api_key=self._key or "none", max_retries=0
        )
        self._headers = request_headers(self.client, endpoint.url, endpoint.api_key_env)

    def ask(self, messages: Messages) -> dict[str, Any]:
        """Return the reply, with the request's fields under `sent`.

        If reasoning used up the tokens, ask again with more, unless the user set the limit.
        """
        messages = to_api_format(messages, self._url_of)
        reply, form = self._send_adapted(messages, replace(self.form))
        if reply["finish_reason"] not in UNANSWERED:
            self.form.learn(form)
        if self.top_logprobs or not self._chooses_max_tokens:
            return reply
        if self.form.begins_in_thought is None and may_be_thought(reply):
            reply, form = self._retry_longer_to_detect_thought(messages, reply, form)
        for extra in REASONING_TOKENS:
            ran_out = reply["finish_reason"] == "length" and reply["reasoned"]
            if ran_out and extra > form.reasoning_tokens:
                try:
                    reply, form = self._send_adapted(
                        messages, replace(form, reasoning_tokens=extra)
                    )
                except Refused:  # It is more than the model's context.
                    break
        if reply["finished"]:
            self.form.learn(form)
        return reply

    def _retry_longer_to_detect_thought(
        self, messages: Messages, reply: dict[str, Any], form: RequestForm
    ) -> tuple[dict[str, Any], RequestForm]:
        """Ask for a cut-off reply again with more tokens, and keep that if it was a thought."""
        with contextlib.suppress(Refused):
            longer = self._send_adapted(
                messages, replace(form, reasoning_tokens=REASONING_TOKENS[0])
            )
            if self.form.begins_in_thought:
                return longer
        if self.form.begins_in_thought is None:
            self.form.begins_in_thought = False
        return reply, form

    @property
    def _chooses_max_tokens(self) -> bool:
        return not any(name in self.endpoint.request for name in _MAX_TOKENS_FIELDS)

    def _send_adapted(
        self, messages: Messages, form: RequestForm
    ) -> tuple[dict[str, Any], RequestForm]:
        """Send a request, changing any default field that is refused. Return reply and form."""
        defaults = {"temperature": 0}
        if self.top_logprobs:
            defaults = {**_LOGPROBS_FIELDS, "top_logprobs": self.top_logprobs}
        if not form.takes_temperature:
            del defaults["temperature"]
        if not form.takes_top_p:
            defaults.pop("top_p", None)
        if self._chooses_max_tokens:
            defaults[form.limit] = self.max_tokens + form.reasoning_tokens
        fields = {**defaults, **self.endpoint.request}
        if not fields.get("logprobs"):  # Servers refuse the one without the other.
            fields.pop("top_logprobs", None)
        sent = {name: value for name, value in fields.items() if value is not None}
        result = self._send_with_retries(messages, sent)
        if not isinstance(result, Failure):
            self.form.observe(result)
            return reread(result, self.form.begins_in_thought) | {"sent": sent}, form

        message = f"{self.endpoint.url} gave no reply: {result}. Replies so far are saved."
        if result.status in (401, 403) and not (self._key or result.is_refusal):
            raise CredmechError(f"{message} It was sent no key. {HOW_TO_NAME_A_KEY}.")
        if not result.is_refusal:
            raise CredmechError(f"{message} The same command asks for the rest.")
        changeable = defaults.keys() - self.endpoint.request
        named = {name for name in changeable if name in result.message}
        if "max_tokens" in named and _UNSUPPORTED.search(result.message):
            extra = max(form.reasoning_tokens, REASONING_TOKENS[0])
            form = replace(form, limit="max_completion_tokens", reasoning_tokens=extra)
        elif "top_p" in changeable and _SAMPLING.search(result.message):
            # Some servers take only one of the two, and it is the temperature that matters.
            form = replace(form, takes_top_p=False)
        elif "temperature" in named and not ("top_p" in sent and _TOP_P.search(result.message)):
            form = replace(form, takes_temperature=False)
        else:
            raise Refused(message)
        return self._send_adapted(messages, form)

    def _send_with_retries(
        self, messages: Messages, sent: dict[str, Any]
    ) -> dict[str, Any] | Failure:
        tries = 0
        while isinstance(result := self._send(messages, sent), Failure):
            if not result.is_transient or tries == self.endpoint.retries:
                return result
            is_rate_limit, n_replies_before = result.status == 429, self._n_replies
            backoff = RATE_LIMIT_BACKOFF if is_rate_limit else FAILURE_BACKOFF
            seconds = result.retry_after or min(backoff * 2**tries, MAX_BACKOFF)
            if seconds > MAX_RETRY_AFTER:
                return Failure(f"{result}, and it asks to wait {progress.duration(seconds)}")
            if seconds >= progress.LOG_AFTER:
                progress.say(f"Waiting {progress.duration(seconds)}: {result}.")
            if self._wait(seconds):
                return result
            # While other threads get replies, a rate limit is temporary: start counting anew.
            tries = 0 if is_rate_limit and self._n_replies > n_replies_before else tries + 1
        self._n_replies += 1
        return result

    def _wait(self, seconds: float) -> bool:
        """Wait, and return whether `stopped` ended the wait early."""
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
        result = read_response(response.status_code, response.headers, response.text, self._key)
        if isinstance(result, Failure) or self.trial or not self.top_logprobs:
            return result
        has_no_answer = result["finish_reason"] in UNANSWERED or not result["reply"]
        if "logprobs" in result or result["reasoned"] or has_no_answer:
            return result
        return Failure(
            "Its answer lacks the log-probabilities that this run is scored by. If it routes "
            "among providers, name one with --request in a new folder"
        )
