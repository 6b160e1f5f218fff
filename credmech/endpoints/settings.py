"""An endpoint's address and request settings, checked as they are given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from credmech.arguments import as_whole
from credmech.endpoints.credentials import HOW_TO_NAME_A_KEY
from credmech.errors import CredmechError


@dataclass(frozen=True)
class EndpointSettings:
    """The fields of `Endpoint`, whose docstring describes them."""

    url: str
    name: str
    concurrency: int = 4
    retries: int = 6
    request: Mapping[str, Any] = field(default_factory=dict)
    api_key_env: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.url, self.name, self.api_key_env or "")):
            raise CredmechError("An endpoint's url, name and api_key_env must each be a str.")
        if not isinstance(self.request, Mapping):
            raise CredmechError(f"request must be a dict of fields, not {self.request!r:.80}.")
        parts = urlsplit(self.url)
        if "@" in parts.netloc or parts.query:
            raise CredmechError(
                "The endpoint's URL is saved with the run, so it may hold no login and no query. "
                f"{HOW_TO_NAME_A_KEY}."
            )
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise CredmechError(f"The endpoint must be an http or https URL, not {self.url!r}.")
        vars(self)["concurrency"] = as_whole(self.concurrency, "concurrency", 1)
        vars(self)["retries"] = as_whole(self.retries, "retries", 0)
