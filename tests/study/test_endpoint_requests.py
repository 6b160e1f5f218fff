"""What an endpoint is sent: keys, sampling fields and tool calls; and room for a thought."""

import json

import pytest

from credmech import CredmechError, LogitDiff, Prompt
from credmech.endpoints.credentials import api_key
from credmech.endpoints.endpoint import count_replies
from credmech.store.runs import open_run
from credmech.study import Endpoint
from credmech.study.command import EndpointChoice, ModelChoice
from tests.mock_endpoint import KEY, completion, error, listing, serving

FOR_OPENAI = {
    "OPENAI_ADMIN_KEY": "secret-admin",
    "OPENAI_ORG_ID": "secret-organisation",
    "OPENAI_PROJECT_ID": "secret-project",
    "OPENAI_CUSTOM_HEADERS": "X-Team: secret-team\nauthorization: Bearer secret-gateway",
}


@pytest.fixture
def mock():
    with serving(lambda body: completion("Paris")) as server:
        yield server


def ask(endpoint, folder, prompts=("Which?",)):
    with open_run(folder, "mine", {}) as saved:
        return endpoint.replies([Prompt(prompt) for prompt in prompts], 256, saved)


@pytest.mark.parametrize(
    "url, gets_it",
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1/", True),
        ("https://gateway.example/openai/", True),
        ("https://gateway.example/other", False),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://example.org/api.openai.com/v1", False),
    ],
)
def test_openais_key_belongs_to_openai_and_its_stand_in(url, gets_it, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/openai")
    assert api_key(url, None) == (KEY if gets_it else "")


def test_another_server_gets_only_the_key_that_is_named(mock, tmp_path, monkeypatch):
    for name, value in (FOR_OPENAI | {"OTHER_KEY": "other"}).items():
        monkeypatch.setenv(name, value)
    ask(Endpoint(mock.url, "m"), tmp_path / "stand-in")
    assert "secret-project" in mock.last_headers.values()

    monkeypatch.delenv("OPENAI_BASE_URL")
    for variable, key in ((None, "none"), ("OTHER_KEY", "other")):
        ask(EndpointChoice(mock.url, api_key_env=variable).open(ModelChoice("m")), tmp_path / key)
        assert mock.last_headers.get_all("Authorization") == [f"Bearer {key}"]
        assert KEY not in str(mock.last_headers) and "secret" not in str(mock.last_headers)


def test_a_missing_key_says_how_to_name_one_and_quotes_none(mock, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    mock.answer = lambda body: error(401, "Unauthorized")
    with pytest.raises(CredmechError, match="sent no key.*--api-key-env"):
        ask(Endpoint(mock.url, "m"), tmp_path)
    endpoint = Endpoint(mock.url, "m", api_key_env="gsk_secret")
    with pytest.raises(CredmechError, match="not the key itself") as caught:
        ask(endpoint, tmp_path)
    assert "secret" not in f"{caught.value} {endpoint!r} {endpoint.describe()}"


@pytest.mark.parametrize("has_logprobs", [False, True])
@pytest.mark.parametrize(
    "why", ["`temperature` and `top_p` cannot both be specified.", "`top_p` must be < 1.0"]
)
def test_top_p_gives_way_and_the_temperature_stays(why, has_logprobs, mock, tmp_path):
    def answer(body):
        if "top_p" in body and "temperature" in body:
            return error(400, why)
        return listing(body, {"Yes": 0.8, "No": 0.2}) if has_logprobs else completion("Yes")

    mock.answer, prompts = answer, [Prompt("One?"), Prompt("Two?")]
    with open_run(tmp_path / "ours", "mine", {}) as saved:
        Endpoint(mock.url, "m").measure(prompts, LogitDiff("Yes", "No"), saved)
    assert sum("top_p" in body for body in mock.requests) == 1
    assert mock.requests[-1]["temperature"] == (1 if has_logprobs else 0)
    with pytest.raises(CredmechError, match="top_p"):
        ask(Endpoint(mock.url, "m", request={"top_p": 0.9}), tmp_path / "the user's")


@pytest.mark.parametrize(
    "opening, closing",
    [
        ("", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<|channel>thought\n", "<channel|>"),
        ("analysis", "assistantfinal"),
    ],
)
def test_a_thought_that_is_cut_off_from_the_first_reply_on_gets_room(
    opening, closing, mock, tmp_path
):
    thought = f"{opening}Perhaps Lyon. Let me"
    cut, whole = completion(thought, "length"), completion(f"{thought} see.{closing}Paris")
    mock.answer = lambda body: cut if body["max_tokens"] == 256 else whole
    rows = ask(Endpoint(mock.url, "m", concurrency=1), tmp_path, "ab")
    assert rows["answer"].tolist() == ["Paris"] * 2 and len(mock.requests) == 3


@pytest.mark.parametrize("text", ["Use the `<think>` tag. Paris", "In [THINK] and [/THINK]. Paris"])
def test_a_reply_that_only_mentions_a_mark_is_all_answer(text, mock, tmp_path):
    mock.answer = lambda body: completion(text)
    rows = ask(Endpoint(mock.url, "m"), tmp_path)
    assert rows[["answer", "thinking"]].values.tolist() == [[text, False]]


def test_the_oldest_replies_were_sampled_if_the_user_set_a_temperature(tmp_path):
    reply = {"reply": "Paris", "finished": True, "thinking": False, "thought": ""}
    with open_run(tmp_path, "mine", {"model": {"request": {"temperature": 1}}}) as saved:
        saved.write_note("reply-old", reply)
        saved.write_note("reply-new", reply | {"sent": {"temperature": 0}})
        assert count_replies(saved) == (2, 0, 1)


def test_a_long_answer_stays_cut_and_only_the_first_is_looked_into(mock, tmp_path):
    cut, whole = completion("Paris is", "length"), completion("Paris is the capital.")
    mock.answer = lambda body: cut if body["max_tokens"] == 256 else whole
    rows = ask(Endpoint(mock.url, "m", concurrency=1), tmp_path, "abc")
    assert rows["answer"].tolist() == ["Paris is"] * 3 and not rows["thinking"].any()
    assert [body["max_tokens"] for body in mock.requests] == [256, 4256, 256, 256]


def test_under_the_users_limit_a_cut_off_thought_is_no_answer(mock, tmp_path):
    replies = {"a": completion("Perhaps Lyon", "length"), "b": completion("Hm.</think>Paris")}
    mock.answer = lambda body: replies[body["messages"][0]["content"]]
    endpoint = Endpoint(mock.url, "m", concurrency=1, request={"max_tokens": 9})
    rows = ask(endpoint, tmp_path, "ab")
    assert rows[["answer", "thinking"]].values.tolist() == [["", True], ["Paris", False]]


@pytest.mark.parametrize(
    "call",
    [
        {"type": "function", "function": {"name": "f", "arguments": '{"city": "Zürich"}'}},
        {"type": "function", "function": {"name": "f", "arguments": {"city": "Zürich"}}},
        {"name": "f", "arguments": {"city": "Zürich"}},
    ],
)
def test_tool_calls_are_sent_as_the_api_defines_them(call, mock, tmp_path):
    messages = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": None, "tool_calls": [call, call | {"id": "mine"}]},
        {"role": "tool", "tool_call_id": "mine", "content": "Second"},
        {"role": "tool", "content": "First"},
    ]
    ask(Endpoint(mock.url, "m"), tmp_path, [messages])
    _, asking, *results = mock.requests[0]["messages"]
    first, second = asking["tool_calls"]
    assert [result["tool_call_id"] for result in results] == ["mine", first["id"]]
    assert first["id"] != second["id"] and first["type"] == "function"
    assert json.loads(first["function"]["arguments"]) == {"city": "Zürich"}
