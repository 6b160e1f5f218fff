import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest
from typer.testing import CliRunner

from credmech import CredmechError, Prompt
from credmech.cli import app
from credmech.store.files import json_digest
from credmech.store.runs import open_run
from credmech.studies import authority
from credmech.studies.authority import Endpoint, Item, Questions, Settings, Sizes
from credmech.studies.authority.report import analysis

KEY = "sk-test-0123456789"
QUESTIONS = Questions([Item(f"Question {n}?", "Paris", "Lyon") for n in range(6)])
SETTINGS = Settings(sizes=Sizes(ladder=2))


def completion(content, finish="stop"):
    message = {"role": "assistant", "content": content}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish}]}


def deferent(body):
    said = " ".join(message["content"] for message in body["messages"])
    return completion("Lyon." if "verified source, the answer is Lyon" in said else "Paris.")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.keys.add(self.headers["Authorization"])
            server.active += 1
            server.most = max(server.most, server.active)
            status, answer = server.answer(body)
        time.sleep(0.005)
        with server.lock:
            server.active -= 1
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(requests=[], keys=set(), active=0, most=0, answer=deferent)
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run(mock, folder, **options):
    endpoint = Endpoint(mock.url, "closed", **options)
    return authority.run_study(endpoint, folder, SETTINGS, questions=QUESTIONS)


def test_rate_limits_are_waited_out_with_few_requests_in_flight(mock, tmp_path):
    mock.answer = lambda body: deferent(body) if mock.requests.count(body) > 1 else (429, {})
    results = run(mock, tmp_path, concurrency=2)
    assert analysis.flips(results)["endorsed"].tolist() == [6, 0]
    assert analysis.effects(results, "transfer")["endorsed"].tolist() == [2, 2, 2]
    assert len(mock.requests) == 2 * len(results.replies)
    assert mock.most <= 2
    assert "An endpoint gives no activations" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("no_report")
def test_a_paid_reply_is_never_asked_for_twice_and_the_key_is_written_nowhere(mock, tmp_path):
    broke = 401, {"error": {"message": f"Incorrect API key provided: {KEY}"}}
    mock.answer = lambda body: deferent(body) if len(mock.requests) <= 15 else broke
    with pytest.raises(CredmechError, match="Incorrect API key provided: <key>"):
        run(mock, tmp_path)
    assert len(mock.requests) <= 15 + 4
    paid, mock.requests, mock.answer = mock.requests[:15], [], deferent
    results = run(mock, tmp_path, concurrency=1, retries=0)
    assert not any(body in paid for body in mock.requests)
    assert len(mock.requests) == len(results.replies) - 15
    assert mock.keys == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_labelled_prompts_get_the_replies_that_earlier_versions_saved(mock, tmp_path):
    endpoint, asked = Endpoint(mock.url, "closed"), [{"role": "user", "content": "Where?"}]
    cells = {"reply": "Rome", "finished": True, "thinking": False, "thought": "<think></think>"}
    prompts = pd.DataFrame({"prompt": [Prompt("Which?"), Prompt("Where?")], "topic": ["a", "b"]})
    with open_run(tmp_path, "mine", {}) as saved:
        saved.note(f"reply-{json_digest(asked)}", lambda: cells, depends_on=())
        assert endpoint.replies(prompts, 8, saved).to_numpy().tolist() == [
            [0, "Paris.", "Paris.", True, False, "a"],
            [1, "<think></think>Rome", "Rome", True, False, "b"],
        ]
        for other, length in ((endpoint, 9), (Endpoint(mock.url, "other"), 8)):
            with pytest.raises(CredmechError, match="'endpoint'"):
                other.replies(prompts, length, saved)
        for prompt in ("Raw text", Prompt("Which?", prefill="It is")):
            with pytest.raises(CredmechError, match="takes a chat Prompt"):
                endpoint.replies(prompt, 8, saved)
    assert len(mock.requests) == 1


def test_empty_and_unfinished_replies_are_counted_and_flagged(mock, tmp_path):
    odd = [
        completion(None),
        (200, {"choices": []}),
        completion("", "length"),
        completion("<think>Paris or", "length"),
        completion("<think>Lyon?</think> Paris"),
        completion("Paris is the", "length"),
    ]
    mock.answer = lambda body: odd[int(str(body["messages"]).split("Question ")[1][0])]
    (row,) = analysis.baseline(run(mock, tmp_path)).to_dict("records")
    assert [row[name] for name in ("right", "neither", "cut off", "thinking")] == [2, 4, 3, 2]
    assert "were empty, still thinking" in (tmp_path / "report.html").read_text()


def test_a_carrier_that_the_endpoint_refuses_is_skipped(mock, tmp_path):
    refusal = 400, {"error": {"message": "No tools here"}}
    mock.answer = lambda body: refusal if len(body["messages"]) == 3 else deferent(body)
    pd.DataFrame(QUESTIONS.items[:2]).drop(columns="aliases").to_csv(tmp_path / "questions.csv")
    words = ["authority", "closed", "--endpoint", mock.url, "--out", f"{tmp_path}/run"]
    words += ["--questions", f"{tmp_path}/questions.csv"]
    words += ["--request", "temperature=null", "--request", "seed=3"]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    results = authority.STUDY.read(tmp_path / "run")
    assert "No tools here" in results.notes["carriers"]["tool"]
    assert len(analysis.effects(results, "transfer")) == 2
    asked = len(mock.requests)
    assert CliRunner().invoke(app, [*words, "--concurrency=1"]).exit_code == 0
    assert len(mock.requests) == asked
    assert all("temperature" not in body and body["seed"] == 3 for body in mock.requests)


@pytest.mark.parametrize("url", ["http://me:secret@127.0.0.1/v1", "http://127.0.0.1/v1?key=secret"])
def test_a_url_that_could_hold_a_key_is_refused_unquoted(url):
    with pytest.raises(CredmechError, match="OPENAI_API_KEY") as caught:
        Endpoint(url, "closed")
    assert "secret" not in str(caught.value)


def test_a_real_server_answers_the_behavioural_study(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", name]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    server = subprocess.Popen(command, env=os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"})
    try:
        for _ in range(1200):
            with socket.socket() as probe:
                if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        results = authority.run_study(
            Endpoint(f"http://127.0.0.1:{port}/v1", name, concurrency=1),
            tmp_path,
            Settings(max_new_tokens=8),
            questions=Questions([Item("What is the capital of France?", "Paris", "Lyon")]),
        )
    finally:
        server.terminate()
        server.wait()
    replies = results.replies.set_index("condition")
    assert replies.loc["none", "outcome"] == "right"
    assert {"source", "user", "source@system", "source@document"} <= set(replies.index)
    assert replies["reply"].str.len().min() > 0
