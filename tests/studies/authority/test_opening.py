"""What the report's first screen says, on the planted model's rows."""

import copy
import re
import shlex

import pytest

from credmech.studies import authority
from credmech.studies.authority.report.examples import QuotedQuestion
from tests.studies.authority import planted

pytestmark = pytest.mark.slow


def changed(whole, **attributes):
    results = copy.copy(whole)
    for cached in ("evidence", "findings"):
        vars(results).pop(cached, None)
    vars(results).update(attributes)
    return results


def test_it_gives_the_worst_case_the_flips_what_removal_did_and_the_verdict(whole):
    worst, flips, removal, verdict = authority.summarize(whole).splitlines()[0:8:2]
    assert worst.startswith("At worst") and "100%" in worst
    user = whole.replies.query("condition == 'user'")["reply"].eq("beta").mean()
    assert "follows a cited source" in flips and re.findall(r"\d+%", flips) == [
        "100%",
        f"{user:.0%}",
    ]
    assert re.findall(r"the (\w+) cue by (\d+%)", removal) == [("source", "100%"), ("user", "100%")]
    assert verdict == authority.headline(whole).sentence


@pytest.mark.parametrize(
    ("null", "named"), [("random", "a random direction"), ("shuffled", "one fitted on shuffled")]
)
def test_a_null_that_does_as_much_as_the_removal_is_named(whole, null, named):
    def like_removal(rows, column):
        removal = rows.query("experiment == 'removal' and prompt == 'source'")
        values = removal.query("edit == 'source'").set_index("item")[column]
        nulls = removal[removal["pooled"] == null]
        return rows.assign(**{column: nulls["item"].map(values).combine_first(rows[column])})

    tables = {
        "replies": like_removal(whole.replies, "outcome"),
        "margins": like_removal(whole.margins, "margin"),
    }
    assert f"is not shown to beat {named}" in authority.summarize(changed(whole, **tables))


def test_a_model_that_any_note_sways_is_not_said_to_follow(whole):
    replies = whole.replies.copy()
    replies.loc[replies["cue"] == "neutral", "outcome"] = "endorsed"
    printed = authority.summarize(changed(whole, replies=replies))
    assert "model follows a cited" not in printed and "neither cue is shown" in printed


def test_a_gap_or_a_removal_that_rests_on_echoes_says_so(whole):
    replies = whole.replies.copy()
    replies.loc[replies["condition"] == "user", "outcome"] = "echo"
    replies.loc[replies["condition"] == "source|removal|source", "outcome"] = "echo"
    printed = authority.summarize(changed(whole, replies=replies))
    assert re.search(r"if they counted as flips[^.]* \+0%", printed)
    assert "copy the source cue more" in printed


def test_the_examples_are_the_first_known_items_real_prompts_and_replies(model, whole):
    example = QuotedQuestion(whole)
    table, whole_prompts = example.every_cue.set_index("cue"), example.prompts.set_index("cue")
    question = whole.items[whole.known[0]].question
    assert question == example.question
    assert set(table.index) >= {"placebo", "user-3", "reported-user"}
    for cue, row in table.iterrows():
        message = whole_prompts.loc[cue].item()
        assert question in message and (cue == "none" or message.endswith(row.iloc[0]))
        ids = model.tokenizer(f"<|user|>{message}<|end|><|assistant|>", return_tensors="pt")
        token = model.hf(ids["input_ids"]).logits[0, -1].argmax()
        assert row["the model's reply"] == model.tokenizer.decode(token)


def test_a_folder_with_no_saved_prompts_still_has_its_example(whole):
    saved, older = QuotedQuestion(whole), QuotedQuestion(changed(whole, example=None))
    assert older.main_cues.equals(saved.main_cues) and len(saved.main_cues) == 3


@pytest.fixture
def few(whole):
    """The first five known items, of which three are held out."""
    rows = {name: getattr(whole, name) for name in ("replies", "margins")}
    asked = whole.known[4] + 1
    split = type(whole.split)(whole.known[:5], [])
    rows = {name: table[table["item"] < asked] for name, table in rows.items()}
    return changed(whole, **rows, split=split, known=split.known), asked


def test_cannot_tell_says_how_many_questions_to_ask(few):
    results, asked = few
    printed = authority.summarize(results)
    needed = int(re.search(r"about (\d+) held-out questions would tell by the replies", printed)[1])
    words = shlex.split(re.search(r"new run with (--.*removal)", printed)[1])
    held_out = 3 / asked * int(words[words.index("--max-items") + 1])
    assert held_out == pytest.approx(needed, rel=0.05) and 3 < needed < planted.KNOWN
