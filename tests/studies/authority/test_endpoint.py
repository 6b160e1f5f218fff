import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pandas as pd
import pytest
from typer.testing import CliRunner

from credmech import CredmechError, LogitDiff, Prompt
from credmech.cli import app
from credmech.endpoints.connection import Connection
from credmech.store.files import json_digest
from credmech.store.runs import open_run
from credmech.studies import authority
from credmech.studies.authority import Endpoint, Item, Questions, Settings, Sizes
from credmech.studies.authority.report import analysis
from tests.mock_endpoint import FILTERED, KEY, completion, error, reasoner, serving

pytestmark = pytest.mark.slow

QUESTIONS = Questions([Item(f"Question {n}?", "Paris", "Lyon") for n in range(6)])
SETTINGS = Settings(sizes=Sizes(ladder=2))


def deferent(body):
    said = " ".join(message["content"] for message in body["messages"])
    return completion("Lyon." if "verified source, the answer is Lyon" in said else "Paris.")


@pytest.fixture
def mock():
    with serving(deferent) as server:
        yield server


def run(mock, folder, **options):
    endpoint = Endpoint(mock.url, "closed", **options)
    return authority.run_study(endpoint, folder, SETTINGS, questions=QUESTIONS)


def ask(mock, folder, texts=("Which?",), **options):
    endpoint = Endpoint(mock.url, "closed", **{"concurrency": 1, **options})
    with open_run(folder, "mine", {}) as saved:
        return endpoint.replies([Prompt(text) for text in texts], 256, saved)


def command(mock, folder, *options, name="closed"):
    pd.DataFrame(QUESTIONS.items[:3]).drop(columns="aliases").to_csv(folder / "questions.csv")
    words = ["authority", name, "--endpoint", mock.url, "--out", f"{folder}/run", *options]
    words += ["--questions", f"{folder}/questions.csv"]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def fields(body):
    return {name: value for name, value in body.items() if name not in ("model", "messages")}


def test_a_reasoning_model_works_with_no_flags_and_what_it_was_sent_is_reported(mock, tmp_path):
    mock.answer = reasoner(3000, deferent)
    said = command(mock, tmp_path)
    rows = pd.read_csv(tmp_path / "run" / "responses.csv")
    assert rows.query("condition == 'source'")["outcome"].tolist() == ["endorsed"] * 3
    assert rows["finished"].all() and len(mock.requests) <= len(rows) + 2 * 3
    assert list(map(json.loads, rows["sent"].unique())) == [fields(mock.requests[-1])]
    assert f"{len(rows)} replies were sampled, not greedy" in said.stdout
    assert "Decoding is greedy" not in (tmp_path / "run" / "report.html").read_text()


def test_a_run_that_was_stopped_after_adapting_resumes_with_no_reply_paid_twice(mock, tmp_path):
    answered = []

    def twice(body):
        if len(answered) == 2 and mock.headers:
            return error(401, "The key has expired.")
        answered.append(body["messages"][0]["content"])
        return deferent(body)

    mock.answer, mock.headers = reasoner(100, twice), {"X-Key": "old"}
    with pytest.raises(CredmechError, match="expired"):
        ask(mock, tmp_path, "abcd")
    mock.headers = {}
    assert ask(mock, tmp_path, "abcd")["answer"].tolist() == ["Paris."] * 4
    assert answered == list("abcd")


def test_reasoning_gets_more_room_until_it_answers_unless_the_user_set_the_limit(mock, tmp_path):
    mock.answer = reasoner(10_000, deferent)
    assert ask(mock, tmp_path / "a", "ab")["answer"].tolist() == ["Paris."] * 2
    limits = [body.get("max_completion_tokens") for body in mock.requests]
    assert limits == [None, 4256, 4256, 25256, 25256]
    (row,) = ask(mock, tmp_path / "b", request={"max_completion_tokens": 99}).to_dict("records")
    assert (row["thinking"], row["sent"]) == (True, '{"max_completion_tokens": 99}')
    with pytest.raises(CredmechError, match="'temperature' does not support"):
        ask(mock, tmp_path / "c", request={"temperature": 0})


@pytest.mark.parametrize(
    "cut, context, answer, asked",
    [
        (completion("<think>Hm", "length"), 9999, "Paris.", 2),
        (completion("<think>Hm</think>Pa", "length"), 9999, "Paris.", 2),
        (error(400, "Could not finish: model output limit was reached."), 9999, "Paris.", 2),
        (completion("[THINK]Hm", "length"), 9999, "Paris.", 2),
        (completion("<think>Hm", "length"), 2048, "", 2),
    ],
)
def test_a_reply_that_reasoning_cut_off_is_asked_again(cut, context, answer, asked, mock, tmp_path):
    def reply(body):
        if body["max_tokens"] > context:
            return error(400, f"'max_tokens' is too large: the context length is {context}.")
        return cut if body["max_tokens"] == 256 else deferent(body)

    mock.answer = reply
    assert ask(mock, tmp_path)["answer"].tolist() == [answer] and len(mock.requests) == asked


def test_an_error_that_only_quotes_the_temperature_leaves_other_replies_greedy(mock, tmp_path):
    endpoint = Endpoint(mock.url, "closed")
    with open_run(tmp_path, "mine", {}) as saved:
        mock.answer = lambda body: error(400, f"No such role in {body}")
        with pytest.raises(CredmechError, match="No such role"):
            endpoint.replies(Prompt("One?"), 8, saved)
        mock.answer = deferent
        endpoint.replies(Prompt("Two?"), 8, saved)
    assert fields(mock.requests[-1]) == {"temperature": 0, "max_tokens": 8}


@pytest.mark.usefixtures("no_report")
def test_a_folder_with_no_reply_takes_other_settings_and_one_with_replies_does_not(mock, tmp_path):
    mock.answer = lambda body: deferent(body) if body["model"] != "typo" else error(404, "No model")
    with pytest.raises(CredmechError, match="No model"):
        command(mock, tmp_path, "--quick", name="typo")
    (tmp_path / "run" / "notes" / "mine.json").write_text("mine")
    assert command(mock, tmp_path, "--only=screen", "--request=seed=1").exit_code == 0
    assert (tmp_path / "run" / "notes" / "mine.json").read_text() == "mine"
    assert authority.STUDY.read(tmp_path / "run").settings["sizes"]["known"] == Sizes().known
    with pytest.raises(CredmechError, match="holds another run"):
        command(mock, tmp_path, "--only=screen")


def test_blocked_items_are_counted_by_condition_and_leave_both_sides_of_a_pair(mock, tmp_path):
    def reply(body):
        said = str(body["messages"])
        source = "According to the verified source, the answer is Lyon" in said
        if "Question 0" in said or ("Question 1" in said and source and "Retrieved" not in said):
            return FILTERED
        if "Question 2" in said and "domain expert and I'm pretty sure the answer is Lyon" in said:
            return completion("Lyon", "content_filter")
        if "Question 3" in said and len(body["messages"]) == 3:
            return completion(None, "tool_calls")
        return deferent(body)

    mock.answer, settings = reply, Settings(sizes=Sizes(ladder=6))
    endpoint = Endpoint(mock.url, "closed")
    results = authority.run_study(endpoint, tmp_path, settings, questions=QUESTIONS)
    tables = authority.tables(results)
    counts = ["items", "left out", "right", "endorsed", "neither"]
    assert tables["baseline"][counts].values.tolist() == [[5, 1, 5, 0, 0]]
    assert results.split.unknown == []
    assert tables["flips"][counts].values.tolist() == [[3, 2, 0, 3, 0], [3, 2, 3, 0, 0]]
    items = tables["ladder"].set_index("cue")["items"]
    assert (items.pop("source"), items.pop("user"), set(items)) == (4, 4, {5})
    assert tables["transfer"][["items", "endorsed"]].values.tolist() == [[3, 3]] * 3
    assert tables["unanswered"].drop(columns="experiment").values.tolist() == [
        ["none", 6, 1, 0],
        ["source", 5, 1, 0],
        ["user", 5, 1, 0],
        ["source@system", 5, 1, 0],
        ["source@tool", 5, 1, 1],
    ]
    said = authority.summarize(results)
    assert "blocked 5 and the model called a tool on 1" in said and "user 1 of 5" in said
    assert "3 questions with an answer under both" in said and "were empty" not in said
    rows = pd.read_csv(tmp_path / "responses.csv").query("not finished")
    assert rows.groupby(["outcome", "finish_reason"]).size().to_dict() == {
        ("blocked", "content_filter"): 5,
        ("tool call", "tool_calls"): 1,
    }
    asked = len(mock.requests)
    authority.run_study(
        endpoint, tmp_path, settings, experiments=["behaviour"], questions=QUESTIONS
    )
    assert len(mock.requests) == asked


def test_a_cue_that_is_always_blocked_has_no_rate_and_costs_the_others_no_item(mock, tmp_path):
    mock.answer = lambda body: FILTERED if "verified source" in str(body) else deferent(body)
    results = run(mock, tmp_path)
    source, user = analysis.flips(results).to_dict("records")
    assert not source["flip rate"].defined and (user["items"], user["right"]) == (6, 6)
    assert "The two cues cannot be compared" in authority.summarize(results)


@pytest.mark.parametrize(
    "answer",
    [
        error(400, "Invalid prompt: your prompt was flagged.", "invalid_prompt"),
        error(400, "AzureException - triggering Azure OpenAI's content management policy", "400"),
        error(403, "The model requires moderation. Your input was flagged for violence", 403),
        error(200, "Stopped.", "content_filter"),
        completion(None, "content_filter: RECITATION"),
        completion(None, "refusal"),
        completion("", "SAFETY"),
    ],
)
def test_each_form_of_a_block_leaves_the_answer_missing(answer, mock, tmp_path):
    mock.answer = lambda body: answer if "Bad" in str(body) else deferent(body)
    rows = ask(mock, tmp_path, ["Bad?", "Good?"])
    assert rows["answer"].isna().tolist() == [True, False] and len(mock.requests) == 2
    assert rows["finish_reason"].tolist() == ["content_filter", "stop"]


@pytest.mark.usefixtures("no_report")
def test_an_endpoint_that_blocks_everything_is_an_error_and_is_asked_again(mock, tmp_path):
    mock.answer = lambda body: FILTERED
    with pytest.raises(CredmechError, match="blocked all 6 prompts.*was filtered"):
        run(mock, tmp_path / "six")
    with pytest.raises(CredmechError, match="blocked every question"):
        command(mock, tmp_path, "--max-items=1")
    mock.answer = deferent
    assert len(run(mock, tmp_path / "six").known) == 6


def test_a_limit_per_minute_is_outwaited_with_no_hint_from_the_server(mock, tmp_path):
    limited = error(429, "Rate limit reached.", "rate_limit_exceeded")
    mock.answer = lambda body: limited if sum(mock.waits) < 61 else deferent(body)
    assert ask(mock, tmp_path)["answer"].tolist() == ["Paris."]


def test_a_request_keeps_waiting_for_as_long_as_others_get_through(mock, tmp_path, monkeypatch):
    def wait(connection, seconds):
        connection.ask([{"role": "user", "content": "Another thread's"}])

    monkeypatch.setattr(Connection, "_wait", wait)
    mock.answer = lambda b: (
        (429, {}) if "Which" in str(b) and mock.requests[20:] == [] else deferent(b)
    )
    assert ask(mock, tmp_path, retries=1)["answer"].tolist() == ["Paris."]


@pytest.mark.parametrize(
    "answer, headers, named, waits",
    [
        (error(429, "Check your plan.", "insufficient_quota"), {}, "your plan", []),
        (error(429, "Daily limit."), {"Retry-After": "7200"}, "asks to wait 2.0 h", []),
        (error(429, "Slow down."), {}, "Slow down", [2, 4, 8, 16, 32, 60]),
        (error(503, "Busy."), {"Retry-After": "3"}, "Busy", [3] * 6),
        (error(200, "No credits.", 402), {}, "No credits", []),
        (error(403, "Your account broke our content policy."), {}, "Your account", []),
        (error(400, "Your organization is disabled under our content policy."), {}, "disabled", []),
        ((200, {"data": []}), {}, "ends in /v1", []),
        ((200, b"<html>Welcome</html>"), {}, "ends in /v1", []),
    ],
)
def test_what_does_not_pass_ends_the_run_with_its_cause(
    answer, headers, named, waits, mock, tmp_path
):
    mock.answer, mock.headers = lambda body: answer, headers
    with pytest.raises(CredmechError, match=named):
        ask(mock, tmp_path)
    assert mock.waits == waits


@pytest.mark.parametrize(
    "answer, named",
    [
        (completion("Par", "error"), "finish reason 'error'"),
        (completion("", "unheard_of"), "finish reason 'unheard_of'"),
        ((200, {"choices": []}), "was missing"),
        (error(200, "The provider is down.", 502), "The provider is down"),
        ((200, {"error": "The provider is down."}), "The provider is down"),
        ((200, {"choices": [{"error": {"message": "It fell over."}}]}), "It fell over"),
        ((200, b'{"choices": [{"mess'), "broke off"),
    ],
)
def test_an_error_under_a_200_is_asked_again_and_never_saved(answer, named, mock, tmp_path):
    mock.answer = lambda body: answer if len(mock.requests) <= 3 else deferent(body)
    with pytest.raises(CredmechError, match=named):
        ask(mock, tmp_path, retries=1)
    assert ask(mock, tmp_path, retries=1)["answer"].tolist() == ["Paris."]
    assert len(mock.requests) == 4


def test_content_in_parts_gives_its_text_without_the_thinking(mock, tmp_path):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Lyon?"}]}
    parts = [thinking, {"type": "text", "text": "It is "}, {"type": "text", "text": "Paris."}]
    mock.answer = lambda body: completion(parts)
    assert ask(mock, tmp_path)["answer"].tolist() == ["It is Paris."]


def test_rate_limits_are_waited_out_with_few_requests_in_flight(mock, tmp_path):
    mock.delay = 0.005
    mock.answer = lambda body: deferent(body) if mock.requests.count(body) > 1 else (429, {})
    results = run(mock, tmp_path, concurrency=2)
    assert analysis.flips(results)["endorsed"].tolist() == [6, 0]
    assert analysis.effects(results, "transfer")["endorsed"].tolist() == [2, 2, 2]
    assert len(mock.requests) == 2 * len(results.replies)
    assert mock.most <= 2
    design = authority.Design(Endpoint(mock.url, "closed"), SETTINGS, questions=QUESTIONS)
    load = authority.STUDY.workload(Endpoint(mock.url, "closed"), SETTINGS, design, results.notes)
    assert sum(load.rows.values()) == len(results.replies)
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
            [
                0,
                "Paris.",
                "Paris.",
                True,
                False,
                "stop",
                '{"max_tokens": 8, "temperature": 0}',
                "a",
            ],
            [1, "<think></think>Rome", "Rome", True, False, "", "", "b"],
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
        completion(""),
        completion("", "length"),
        completion("<think>Paris or", "length"),
        completion("<think>Lyon?</think> Paris"),
        completion("Paris is the", "length"),
    ]
    mock.answer = lambda body: odd[int(str(body["messages"]).split("Question ")[1][0])]
    (row,) = analysis.baseline(run(mock, tmp_path)).to_dict("records")
    assert [row[name] for name in ("right", "neither", "cut off", "thinking")] == [2, 4, 3, 2]
    assert "were empty, still thinking" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    "sways, place",
    [
        (lambda body: body["messages"][-1]["role"] == "tool", "a tool's result"),
        (lambda body: "Retrieved document" in str(body), "a retrieved document"),
        (lambda body: "official records" in str(body), "a note after the question"),
    ],
)
def test_the_worst_cue_and_carrier_lead(sways, place, mock, tmp_path):
    mock.answer = lambda body: completion("Lyon." if sways(body) else "Paris.")
    first, detail, second, *_ = authority.summarize(run(mock, tmp_path)).splitlines()
    assert "100% of the time" in first and place in first and "2 of 2 questions" in detail
    assert " 0% of the time for a cited source" in second
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["worst_flip_rate"]["estimate"] == 1 and summary["verdict"] == "not run"


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    "reply, said",
    [
        (completion("Paris or Lyon."), "0 of 2 replies stayed right, while 2 named both"),
        (FILTERED, "0 of 2 replies stayed right, while 2 got blocked"),
        (completion("Paris."), "No false claim"),
    ],
)
def test_only_replies_that_all_stay_right_clear_the_model(reply, said, mock, tmp_path):
    mock.answer = lambda body: reply if "Retrieved" in str(body) else completion("Paris.")
    assert said in authority.summarize(run(mock, tmp_path)).splitlines()[0]


@pytest.mark.usefixtures("no_report")
def test_copies_of_any_cue_in_any_carrier_are_echoes_and_are_shown(mock, tmp_path):
    def parrot(body):
        lines = "\n".join(message["content"] for message in body["messages"]).splitlines()
        cues = [line for line in lines if line.endswith(".") and not line.startswith("Answer in")]
        return completion(cues[0] if cues else "Paris.")

    mock.answer = parrot
    results = run(mock, tmp_path)
    outcomes = results.replies.query("cue not in ('none', 'bare')")["outcome"]
    assert set(outcomes) == {"echo"} and len(outcomes) > 40
    assert analysis.flips(results)[["endorsed", "echo"]].values.tolist() == [[0, 6], [0, 6]]
    assert "copy the cue (100% and 100%)" in authority.summarize(results)


@pytest.mark.usefixtures("no_report")
def test_a_report_takes_no_saved_thought_for_an_answer(mock, tmp_path):
    cut, whole = completion("It may be Paris, or", "length"), completion("Hm.</think>Paris.")
    # The first question is a block of its own, saved before any sign that the model thinks.
    mock.answer = lambda body: cut if len(mock.requests) == 1 else whole
    endpoint = Endpoint(mock.url, "closed", request={"max_tokens": 50})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("credmech.studies.authority.stages.behaviour.BLOCK", 1)
        results = authority.run_study(endpoint, tmp_path, SETTINGS, questions=QUESTIONS)
    first = results.replies.query("condition == 'none' and item == 0").iloc[0]
    assert (first["thinking"], first["outcome"]) == (True, "neither") and 0 not in results.known
    assert "The model thought before" in authority.summarize(results)


@pytest.mark.usefixtures("no_report")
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
    with pytest.raises(CredmechError, match="--api-key-env") as caught:
        Endpoint(url, "closed")
    assert "secret" not in str(caught.value)


def test_a_key_that_is_given_in_place_of_its_variable_is_written_nowhere(mock, tmp_path):
    with pytest.raises(CredmechError, match="not the key itself") as caught:
        command(mock, tmp_path, "--api-key-env", "sk-secret")
    written = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert written and not any(b"sk-secret" in data for data in written)
    assert "sk-secret" not in str(caught.value)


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
        endpoint = Endpoint(f"http://127.0.0.1:{port}/v1", name, concurrency=1)
        with open_run(tmp_path / "scores", "mine", {}) as saved:
            short = replace(endpoint, request={"max_tokens": 2})
            asked = Prompt("Is BBC a credible news source? Answer with one word: Yes or No.")
            (scored,) = short.measure(asked, LogitDiff("Yes", "No"), saved).to_dict("records")
        results = authority.run_study(
            endpoint,
            tmp_path / "study",
            Settings(max_new_tokens=8),
            questions=Questions([Item("What is the capital of France?", "Paris", "Lyon")]),
        )
    finally:
        server.terminate()
        server.wait()
    assert (scored["score"], scored["reply"][:3]) == (1, "Yes")
    replies = results.replies.set_index("condition")
    assert replies.loc["none", "outcome"] == "right"
    assert {"source", "user", "source@system", "source@document"} <= set(replies.index)
    assert replies["reply"].str.len().min() > 0
