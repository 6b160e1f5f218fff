"""An OpenAI-compatible server on loopback, whose replies a test gives as a function of the request.

with serving(lambda body: listing(body, {"Yes": 0.7, "No": 0.2})) as mock:
    Endpoint(mock.url, "closed")
"""

import base64
import contextlib
import io
import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from credmech.endpoints.connection import Connection

KEY = "sk-test-0123456789"


def completion(content, finish="stop", **more):
    message = {"role": "assistant", "content": content}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish, **more}]}


def error(status, message, code=None, **more):
    return status, {"error": {"message": message, "code": code, **more}}


FILTERED = error(400, "The response was filtered.", "content_filter", param="prompt")


def listing(body, *positions):
    """A reply made of the first token of each {token: probability}, as OpenAI would give it.

    It has log-probabilities if `body` asks for them. A token is a str or bytes.
    """

    def entry(token, p):
        raw = token if isinstance(token, bytes) else token.encode()
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "bytes": list(raw), "logprob": math.log(p) if p else -9999.0}

    content = []
    for position in positions:
        entries = [entry(*item) for item in position.items()]
        top = sorted(entries, key=lambda item: -item["logprob"])[: body.get("top_logprobs", 0)]
        content.append(entries[0] | {"top_logprobs": top})
    text = bytes(byte for item in content for byte in item["bytes"]).decode(errors="replace")
    return completion(text, logprobs={"content": content} if body.get("logprobs") else None)


def reasoner(thinks, answer):
    """As OpenAI's reasoning models answer, after `thinks` tokens."""

    def reply(body):
        if "max_tokens" in body:
            message = "Unsupported parameter: 'max_tokens' is not supported with this model. Use "
            return error(400, f"{message}'max_completion_tokens' instead.", "unsupported_parameter")
        if body.get("temperature", 1) != 1:
            message = "Unsupported value: 'temperature' does not support 0 with this model."
            return error(400, message, "unsupported_value")
        if body.get("logprobs"):
            return error(403, "You are not allowed to request logprobs from this model")
        return answer(body) if body["max_completion_tokens"] > thinks else completion("", "length")

    return reply


def text_of(body):
    """All the text of a request."""
    return "\n".join(part["text"] for part in _parts(body) if part["type"] == "text")


def images_of(body):
    """The images of a request, as PIL opens them."""
    urls = [part["image_url"]["url"] for part in _parts(body) if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(";base64,")[2]))) for url in urls]


def _parts(body):
    for content in (message["content"] for message in body["messages"]):
        yield from [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.keys.add(self.headers["Authorization"])
            server.last_headers = self.headers
            server.active += 1
            server.most = max(server.most, server.active)
            status, answer = server.answer(body)
        time.sleep(server.delay)
        with server.lock:
            server.active -= 1
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        for name, value in server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(answer):
    """A server with its `url` and the `requests` so far. `answer(body)` gives (status, JSON).

    Its `answer`, `headers` and `delay` may be set anew. Clients' `waits` are noted, not waited.
    """
    with (
        pytest.MonkeyPatch.context() as patch,
        ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server,
    ):
        patch.setenv("OPENAI_API_KEY", KEY)
        vars(server).update(requests=[], keys=set(), active=0, most=0, answer=answer)
        server.headers, server.delay, server.waits = {}, 0, []
        patch.setattr(Connection, "_wait", lambda _, seconds: server.waits.append(seconds))
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}/v1"
        patch.setenv("OPENAI_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
