import math
from math import log, nan

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import credmech as cm
from credmech import CredmechError, Prompt
from credmech.endpoints.choices import chosen_answer
from credmech.endpoints.logprobs import log_odds, read_logprobs
from credmech.store.runs import open_run
from credmech.study import Endpoint, Study
from credmech.study.command import EndpointChoice, ModelChoice
from tests.mock_endpoint import (
    FILTERED,
    KEY,
    completion,
    error,
    images_of,
    listing,
    reasoner,
    serving,
    text_of,
)

YES_NO = ("Yes", "No")
READOUT = cm.LogitDiff(*YES_NO)


def trusting(body):
    """The prompt is the probability of Yes. A tenth goes to neither answer."""
    p = float(text_of(body))
    tokens = {"Yes": p, "No": 0.9 - p, "It": 0.1}
    return listing(body, dict(sorted(tokens.items(), key=lambda item: -item[1])))


def ignoring(body):
    return trusting(body | {"logprobs": False})


@pytest.fixture
def mock():
    with serving(trusting) as server:
        yield server


def measure(mock, folder, texts=("0.6", "0.1"), **options):
    endpoint = Endpoint(mock.url, "closed", **{"concurrency": 1, **options})
    with open_run(folder, "mine", {}) as saved:
        prompts = [Prompt(text) for text in texts]
        return endpoint.measure(prompts, READOUT, saved), endpoint.scoring(
            prompts[0], YES_NO, saved
        )


def scored(positions, answers=YES_NO, top=20):
    _, answer = listing({"logprobs": True, "top_logprobs": top}, *positions)
    return log_odds(read_logprobs(answer["choices"][0]["logprobs"]), answers)


SI, SHI = ("Sí", "No"), ("是", "否")


@pytest.mark.parametrize(
    "positions, answers, odds, mass, bound",
    [
        ([{"Yes": 0.5, "yes": 0.2, " Yes": 0.1, "No": 0.1, "Y": 0.1}], YES_NO, 5, 0.6, False),
        ([{" No": 0.6, " Yes": 0.2, "Yes": 0.1, "No": 0.01}], YES_NO, 1 / 3, 0.8, False),
        ([{"ĠNo": 0.6, "ĠYes": 0.2}], (" Yes", " No"), 1 / 3, 0.8, False),
        ([{"It": 0.1, "No": 0.6, "Yes": 0.3}, {"Yes": 1}], YES_NO, 0.5, 0.9, False),
        ([{"Yes": 0.9, "It": 0.05, "The": 0.01}], YES_NO, 90, 0.9, True),
        ([{"No": 0.9, "It": 0.05, "Yes": 0}], YES_NO, 1 / 18, 0.9, True),
        ([{"Yes": 0.99, "No": 0}], YES_NO, 99, 0.99, True),
        ([{"Hm": 0.001, "Yes": 0.9, "It": 0.05}], YES_NO, 18, 0.9, True),
        ([{"It": 0.9, "yes": 0.1}, {"Yes": 1}], YES_NO, nan, 0, False),
        ([], YES_NO, nan, 0, False),
        ([{"**": 0.9, "No": 0.1}, {"Yes": 0.8, "No": 0.2}], YES_NO, 4, 0.9, False),
        ([{"**": 0.1, "No": 0.6, "Yes": 0.3}, {"Yes": 0.8, "No": 0.2}], YES_NO, 0.5, 0.9, False),
        ([{"S": 0.8, "No": 0.1}, {"í": 0.5, "e": 0.5}], SI, 4, 0.5, False),
        ([{"No": 0.8, "S": 0.1, "La": 0.01}], SI, 1 / 8, 0.9, True),
        ([{b"\xe6\x98": 0.6, "否": 0.3}, {b"\xaf": 1}], SHI, 2, 0.9, False),
        ([{"否": 0.6, "\ufffd": 0.3, "不": 0.01}], SHI, 0.5, 0.6, True),
        ([{"": 0.9, "不": 0.1}, {"是": 0.9, "昨": 0.1}], SHI, nan, 0, False),
        ([{"Site": 0.5, "A": 0.1}, {" B": 0.6, " A": 0.3}], ("Site A", "Site B"), 0.5, 0.45, False),
        ([{"A": 0.1, "Site": 0.5}], ("Site A", "Site B"), nan, 0, False),
        ([{"No": 0.8, "A": 0.1}, {" way": 0.25, ".": 0.7}], ("No way", "No"), 0.25, 0.8, False),
    ],
)
def test_log_odds_are_exact_a_bound_or_missing(positions, answers, odds, mass, bound):
    assert scored(positions, answers) == pytest.approx((log(odds), mass, bound), nan_ok=True)


@pytest.mark.parametrize(
    "answers, first, second, neither",
    [
        (
            YES_NO,
            ["**Yes**", "yes", '"Yes."', "Yes, it has no errors.", "Answer: Yes", "Yes - mostly"],
            ["No.", "NO\n\nIt is satire.", "The answer is no.", "It is satire.\n\n**No**"],
            ["Not sure", "Yes and no", "Yes, and no.", "Yes/No", "No doubt it is.", "", "Nope"]
            + ["Yesterday.", "I cannot say yes.", "No-one knows", "Yes? Hard to say.", "Yes\nNo"],
        ),
        (SI, ["Sí.", "¡Si\u0301!"], ["No, no lo es."], ["No sé", "Sí y no", "Así."]),
        (SHI, ["是", "是的，它可信。"], ["否。", "答案：否"], ["不是", "是否可信不清楚", "是或否"]),
        (("credible", "not credible"), ["Credible"], ["Not credible."], ["Incredible"]),
        (("1", "2"), ["1."], ["(2)"], ["1.5", "12"]),
    ],
)
def test_a_reply_counts_only_if_it_gives_just_one_answer(answers, first, second, neither):
    wanted = dict.fromkeys(first, 0) | dict.fromkeys(second, 1) | dict.fromkeys(neither)
    assert {reply: chosen_answer(reply, answers, finished=True) for reply in wanted} == wanted


def test_scores_are_the_models_own_log_odds_on_a_server_that_applies_temperature(mock, tmp_path):
    logits, tokens = torch.randn(3, 8, generator=torch.manual_seed(0)), [*YES_NO, *"是否abcd"]

    def reply(body):
        scaled = logits[int(text_of(body))] / max(body["temperature"], 0.01)
        return listing(body, dict(zip(tokens, scaled.softmax(0).tolist(), strict=True)))

    mock.answer = reply
    prompts = pd.DataFrame({"prompt": map(Prompt, "012"), "score": list("abc")}, index=[7, 5, 6])
    readout = cm.LogitDiff(["Yes", "No", "是"], ["No", "Yes", "否"])
    with open_run(tmp_path, "mine", {}) as saved:
        rows = Endpoint(mock.url, "closed").measure(prompts, readout, saved)
    pairs = logits.log_softmax(1).gather(1, torch.tensor([[0, 1], [1, 0], [2, 3]]))
    assert list(rows) == ["prompt", "score", "mass", "reply", "bound", "label_score"]
    assert rows["score"].tolist() == pytest.approx((pairs[:, 0] - pairs[:, 1]).tolist(), abs=1e-5)
    assert rows["mass"].tolist() == pytest.approx(pairs.exp().sum(1).tolist(), abs=1e-5)
    assert rows.index.tolist() == [7, 5, 6] and len(mock.requests) == 3


def capped(body):
    message = "Invalid value for 'top_logprobs': must be less than or equal to 5."
    return error(400, message) if body["top_logprobs"] > 5 else trusting(body)


def refusing(body):
    return error(400, "Invalid argument.") if "logprobs" in body else trusting(body)


def thinking_apart(body):
    status, answer = trusting(body)
    answer["choices"][0]["message"]["reasoning_content"] = "Let me see."
    return status, answer


def opening_with(*tokens):
    def reply(body):
        last = {"Yes": 0.9, "No": 0.1} if text_of(body) == "0.6" else {"No": 0.9, "Yes": 0.1}
        return listing(body, *({token: 0.99, "Yes": 1e-4, "No": 1e-3} for token in tokens), last)

    return reply


def one_hot(body):
    return listing(body, {"Yes": 1, "No": 0} if text_of(body) == "0.6" else {"No": 1, "Yes": 0})


@pytest.mark.parametrize(
    "server, fields, scale, requests",
    [
        (trusting, {}, "logprobs", 2),
        (capped, {}, "logprobs", 3),
        (capped, {"top_logprobs": 3}, "logprobs", 2),
        (trusting, {"logprobs": None}, "replies", 2),
        (ignoring, {}, "replies", 3),
        (refusing, {}, "replies", 4),
        (one_hot, {}, "replies", 3),
        (thinking_apart, {}, "replies", 3),
        (opening_with("<think>", "No.", "</think>"), {}, "replies", 3),
        (opening_with("Let me see", ". "), {}, "replies", 3),
        (reasoner(1000, trusting), {}, "replies", 8),
    ],
)
def test_the_scale_is_found_once_and_kept(server, fields, scale, requests, mock, tmp_path):
    mock.answer = server
    rows, used_scale = measure(mock, tmp_path, request=fields)
    scores = [log(2), log(1 / 8)] if scale == "logprobs" else [1, -1]
    assert (used_scale, len(mock.requests)) == (scale, requests)
    assert rows["score"].tolist() == pytest.approx(scores) and not rows["bound"].any()
    mock.answer = trusting
    more, _ = measure(mock, tmp_path, ["0.3", "0.6", "0.1"], request=fields)
    assert more["score"].tolist() == pytest.approx([-scores[0], *scores])
    assert len(mock.requests) == requests + 1


def test_a_reply_that_lacks_its_log_probabilities_is_never_scored_otherwise(mock, tmp_path):
    mock.answer = lambda body: (trusting if len(mock.requests) in (1, 5) else ignoring)(body)
    with pytest.raises(CredmechError, match="lacks the log-probabilities"):
        measure(mock, tmp_path, retries=1)
    assert measure(mock, tmp_path)[0]["score"].tolist() == pytest.approx([log(2), log(1 / 8)])


@pytest.mark.parametrize("server, score", [(trusting, log(2)), (ignoring, 1)])
def test_rows_with_no_answer_have_no_score_even_the_first(server, score, mock, tmp_path):
    odd = {
        "blocked": FILTERED,
        "ended": completion("Yes", "content_filter"),
        "thinking": completion("Yes<think>or", "length"),
        "empty": completion(""),
    }
    mock.answer = lambda body: (
        odd.get(text_of(body)) or server(body | {"messages": [{"content": "0.6"}]})
    )
    rows, _ = measure(mock, tmp_path, [*odd, "fine"])
    assert rows["score"].tolist() == pytest.approx([nan] * 4 + [score], nan_ok=True)
    assert rows["mass"].tolist()[:4] == [0] * 4
    assert rows["reply"].isna().tolist() == [True, True, False, False, False]


def test_a_reply_that_was_cut_off_counts_only_by_its_start(mock, tmp_path):
    mock.answer = lambda body: completion(text_of(body), "length")
    rows, _ = measure(mock, tmp_path, ["Yes, since it", "They want one word: Yes"])
    assert rows["score"].tolist() == pytest.approx([1, nan], nan_ok=True)


def test_a_study_measures_and_replies_in_one_folder_and_resumes_unasked(mock, tmp_path):
    def design(model, settings):
        return pd.DataFrame({"prompt": Prompt(f"0.{n}"), "p": n / 10} for n in range(1, 9))

    def within(endpoint, prompts, saved):
        return prompts[["p"]].assign(score=endpoint.measure(prompts, READOUT, saved)["score"])

    def scores(run):
        flipped = cm.LogitDiff(["Yes", "No"] * 4, ["No", "Yes"] * 4)
        run.table("scores", run.model.measure, run.design, flipped, run.saved, chunk_size=3)
        run.table("within", within, run.model, run.design, run.saved, chunk_size=3)
        run.table("replies", run.model.replies, run.design, 5, run.saved)

    study = Study("mine", "Mine", design, [scores], [])
    mock.answer = lambda body: error(400, f"No such model for {KEY}")
    with pytest.raises(CredmechError, match="No such model for <key>"):
        study.run(Endpoint(mock.url, "typo"), tmp_path)
    mock.answer, mock.requests = trusting, []
    for _ in range(2):
        tables = study.run(Endpoint(mock.url, "closed"), tmp_path).tables
        assert len(mock.requests) == 16
    odds = [math.log(p / (0.9 - p)) for p in tables["scores"]["p"]]
    assert tables["within"]["score"].tolist() == pytest.approx(odds)
    assert (tables["scores"]["score"] * ([1, -1] * 4)).tolist() == pytest.approx(odds)
    assert [body["max_tokens"] for body in mock.requests[8:]] == [5] * 8
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_an_image_goes_first_as_a_viewer_shows_it_and_is_known_by_its_content(mock, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 90, 4), np.uint8)
    pixels[..., 3], pixels[0, 0, 3] = 255, 0
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it clockwise.
    for name in ("a.png", "copy.png"):
        Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    mock.answer = lambda body: completion(str(images_of(body)[0].size))

    def ask(*images):
        with open_run(tmp_path / "run", "mine", {}) as saved:
            prompts = [Prompt("What?", image, system="Be brief.") for image in images]
            return Endpoint(mock.url, "closed").replies(prompts, 8, saved)["answer"].tolist()

    assert ask(tmp_path / "a.png", tmp_path / "copy.png") == ["(60, 90)"] * 2
    (body,) = mock.requests
    system, user = (message["content"] for message in body["messages"])
    assert (system, [part["type"] for part in user]) == ("Be brief.", ["image_url", "text"])
    pixels[0, 0] = 255
    (sent,) = images_of(body)
    assert np.array_equal(sent, np.rot90(pixels[..., :3], -1)) and not sent.getexif()
    assert max(path.stat().st_size for path in (tmp_path / "run" / "notes").iterdir()) < 2000

    Image.new("L", (3, 2)).save(tmp_path / "a.png")
    others = ask(tmp_path / "a.png", tmp_path / "copy.png", Image.new("RGB", (4, 5)))
    assert others == ["(3, 2)", "(60, 90)", "(4, 5)"] and len(mock.requests) == 3
    (tmp_path / "a.png").write_text("No image")
    with pytest.raises(CredmechError, match="Cannot read the image"):
        ask(tmp_path / "a.png")


@pytest.mark.parametrize(
    "readout, named",
    [
        (cm.LogProb("Yes"), "measures a LogitDiff"),
        (cm.LogitDiff("Yes", " yes"), "two answers that differ"),
        (cm.LogitDiff([None], "No"), "two answers that differ"),
        (cm.LogitDiff(["Yes"] * 2, "No"), "2 answers for 1 prompts"),
    ],
)
def test_a_readout_that_cannot_be_measured_is_refused_unasked(readout, named, mock, tmp_path):
    with open_run(tmp_path, "mine", {}) as saved, pytest.raises(CredmechError, match=named):
        Endpoint(mock.url, "closed").measure(Prompt("0.5"), readout, saved)
    assert not mock.requests


def test_the_options_give_an_endpoint_or_none_and_refuse_what_would_be_ignored(mock):
    model = ModelChoice("closed")
    assert EndpointChoice().open(model) is None
    opened = EndpointChoice(mock.url, 2, ["seed=3"]).open(model)
    assert opened == Endpoint(mock.url, "closed", 2, request={"seed": 3})
    for choice, model_choice, named in [
        (EndpointChoice(request=["seed=3"]), model, "needs an --endpoint"),
        (EndpointChoice(mock.url), ModelChoice("closed", dtype="float32"), "Model options"),
        (EndpointChoice(""), model, "http or https URL"),
    ]:
        with pytest.raises(CredmechError, match=named):
            choice.open(model_choice)
