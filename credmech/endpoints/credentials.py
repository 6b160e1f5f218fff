"""Choose the key and headers for an endpoint, so that OpenAI's are never sent to another host.

The openai client takes OPENAI_API_KEY, OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS
from the environment, and sends them to whichever URL it is given.
"""

import os
import re
from typing import TYPE_CHECKING, Any

from credmech.errors import CredmechError

if TYPE_CHECKING:
    import openai

HOW_TO_NAME_A_KEY = (
    "Put the key in an environment variable, and name that with --api-key-env, or in Python with "
    "api_key_env="
)
# Its regions have hosts such as eu.api.openai.com.
_OPENAI = re.compile(r"https://([a-z0-9-]+\.)*api\.openai\.com(:443)?(/.*)?", re.IGNORECASE)


def is_openai(url: str) -> bool:
    """Whether `url` is OpenAI's own, or the one that the user has set up in its place.

    The path counts, since a gateway may serve several providers from one host.
    """
    base_url = os.environ.get("OPENAI_BASE_URL", "").strip()
    return bool(_OPENAI.fullmatch(url)) or url.rstrip("/") == base_url.rstrip("/")


def api_key(url: str, variable: str | None) -> str:
    """The key in `variable`; without one, OPENAI_API_KEY if `url` is OpenAI's; otherwise ""."""
    variable_read = variable or ("OPENAI_API_KEY" if is_openai(url) else None)
    key = os.environ.get(variable_read, "").strip() if variable_read else ""
    # Neither message quotes the variable, which may be a key that was given in its place.
    if variable and not key:
        raise CredmechError(
            "The environment variable that --api-key-env names is not set, or is empty. Give the "
            "variable's name, not the key itself."
        )
    if not (key.isascii() and key.isprintable()):
        raise CredmechError("The API key holds a line break or a character that is not ASCII.")
    return key


def request_headers(client: "openai.OpenAI", url: str, variable: str | None) -> dict[str, Any]:
    """The headers to set or take out in each request, over those that the client would send."""
    import openai

    headers: dict[str, Any] = {"Authorization": f"Bearer {client.api_key}"}
    if is_openai(url):
        return headers if variable else {}
    headers |= dict.fromkeys(["Accept", "Content-Type"], "application/json")
    headers["User-Agent"] = client.user_agent
    kept = {name.lower() for name in headers}
    unwanted = [name for name in client.default_headers if name.lower() not in kept]
    return dict.fromkeys(unwanted, openai.Omit()) | headers
