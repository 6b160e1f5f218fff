"""The full study's estimates and verdicts, on rows with planted effects."""

import math
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from credmech.report import Verdict
from credmech.studies.brand.chain.design import split_articles
from credmech.studies.brand.chain.sections import axes as axes_section
from credmech.studies.brand.chain.sections import battery as battery_section
from credmech.studies.brand.chain.sections import channels as channels_section
from credmech.studies.brand.chain.sections import findings
from credmech.studies.brand.chain.sections import override as override_section
from credmech.studies.brand.chain.sections import robustness as robustness_section
from credmech.studies.brand.chain.sections import steering as steering_section
from credmech.studies.brand.chain.stages import (
    axes,
    battery,
    channels,
    features,
    robustness,
    steering_effects,
)
from credmech.studies.brand.chain.stages.patching import LayerChoice, find_layer
from credmech.studies.brand.chain.stages.steering import FEATURE, UNSTEERED
from tests.studies.brand import planted

TABLE_8 = {"high": (4.87, 1.58), "low": (-1.00, -4.21)}
CHOICE = LayerChoice(["a0", "a1", "a2"], ["a3", "a4", "a5"], 1, None)
ARTICLES = {"articles": [f"a{n}" for n in range(6)]}
SOME, EVERY = steering_effects.SCOPES


def results(choice=CHOICE, **rows):
    return planted.results(
        rows, {"chain": {}, "stimuli": ARTICLES}, notes={"choice": asdict(choice)}
    )


def noise(rows, size=0.01, seed=0):
    return np.random.default_rng(seed).normal(0, size, len(rows))


def crossed(cells=TABLE_8):
    rows = planted.pages(6).merge(pd.DataFrame({"content": ["well_sourced", "red_flag"]}), "cross")
    cred = [cells[t][c == "red_flag"] for t, c in zip(rows["tier"], rows["content"], strict=True)]
    return rows.assign(cred=cred + noise(rows))


def steered(cred, flipped, unrelated=lambda x, s: x, cells=TABLE_8, strengths=(0.1, 0.2, 0.4)):
    """Each function gives a question's score from its unsteered one and the strength."""
    pages, parts = crossed(cells), []
    plain = {"credible": pages["cred"], "flipped": -pages["cred"], "unrelated": 0 * pages["cred"]}
    for (question, score), change in zip(plain.items(), (cred, flipped, unrelated), strict=True):
        parts.append(
            pages.assign(question=question, direction=UNSTEERED, strength=0.0, score=score)
        )
        for strength in strengths:
            after = change(score, strength) + noise(pages, seed=len(parts))
            parts.append(
                pages.assign(question=question, direction=FEATURE, strength=strength, score=after)
            )
    return pd.concat(parts, ignore_index=True)


def says_no(score, strength):
    return score - 10 * strength


def test_steering_gives_the_papers_cut_and_kept_share_from_its_cells():
    pages = crossed()
    cells = {"high": (-0.76 + 0.75 * 3.29, -0.76), "low": (0, 0)}
    outcome = steering_effects.effect(
        pages.assign(before=pages["cred"], after=crossed(cells)["cred"]), SOME
    )
    assert (outcome.gap.estimate, outcome.cut.estimate, outcome.kept.estimate) == pytest.approx(
        (3.45, 0.404, 0.75), abs=0.01
    )
    assert (outcome.high_cell, outcome.low_cell) == pytest.approx((-0.76, -4.21), abs=0.01)


def test_a_direction_that_says_no_cuts_the_gap_only_when_told_which_pages():
    rows = steered(says_no, says_no, says_no)
    pages = steering_effects.before_and_after(rows, FEATURE, 0.2)
    assert steering_effects.effect(pages, SOME).cut.estimate == pytest.approx(2 / 5.79, abs=0.01)
    assert steering_effects.effect(pages, EVERY).cut.within(-0.01, 0.01)
    verdict = steering_section.verdict(results(steering=rows, strength=rows))
    assert "only if told which pages" in verdict.text and "just says No" in verdict.detail


def test_a_direction_that_shrinks_credibility_passes_the_controls():
    rows = steered(lambda x, s: x * (1 - s / 2) - 20 * s, lambda x, s: x + 20 * s, strengths=[0.2])
    verdict = steering_section.verdict(results(steering=rows, strength=rows))
    assert (verdict.tone, "even when every page" in verdict.text) == ("found", True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ((says_no, lambda x, s: x + s, says_no), "unclear"),
        ((says_no, lambda x, s: x), "unclear"),
        ((lambda x, s: x + s,) * 3, "says Yes"),
        ((lambda x, s: x, says_no), "nothing"),
    ],
)
def test_other_directions_are_not_taken_for_credibility(changes, expected):
    assert steering_effects.specificity(steered(*changes), FEATURE, 0.2) == expected


def test_without_a_gap_or_a_content_effect_the_ratios_are_undefined():
    rows = steered(says_no, says_no, cells=dict.fromkeys(TABLE_8, (1.0, 1.0)))
    outcome = steering_effects.effect(steering_effects.before_and_after(rows, FEATURE, 0.1), SOME)
    assert math.isnan(outcome.cut.estimate) and math.isnan(outcome.kept.estimate)
    assert "no clear gap" in steering_section.verdict(results(steering=rows, strength=rows)).text


def test_a_sentence_around_an_undefined_ratio_is_whole():
    cells = {"high": (3.0, 3.0), "low": (-1.0, -1.0)}
    rows, pages = steered(says_no, says_no, cells=cells), crossed(cells).assign(cite=0.0)
    run = results(steering=rows, strength=rows, override=pages, reading=planted.reading_rows())
    for section in (steering_section, override_section):
        detail = section.verdict(run).detail
        assert "may be 0, so" in detail and "undefined" not in detail


def test_an_override_leads_the_report():
    rows = crossed()
    rows["cite"] = (rows["content"] == "well_sourced") + noise(rows, seed=1)
    reading = planted.reading_rows(reply=lambda outlet, skin: outlet)
    run = results(prior=planted.prior_rows(planted.NO_TIERS), override=rows, reading=reading)
    said = [block.text for block in findings.blocks(run) if isinstance(block, Verdict)]
    assert "overrides" in said[0] and said.count(said[0]) == 1


def test_the_strength_leaves_the_smallest_gap_among_those_that_keep_the_content():
    strengths = (0.1, 0.2, 0.5, 0.9)
    assert steering_effects.choose_strength(steered(says_no, says_no, strengths=strengths)) == 0.5
    flattening = steered(lambda x, s: x * (1 - s) - 5 * s, says_no, strengths=strengths)
    assert steering_effects.choose_strength(flattening) == 0.2
    assert steering_effects.choose_strength(steered(lambda x, s: 0 * x, says_no)) == 0.1


def test_the_slope_ratio_is_the_papers_for_its_slopes():
    def slopes(slope, prefix):
        rows = steered(lambda x, s: x + slope * min(s, 0.2), says_no)
        return steering_effects.slopes(
            rows.assign(outlet=prefix + rows["outlet"]), FEATURE, up_to=0.2
        )

    new, known = slopes(-3.9, "new "), slopes(-6.3, "")
    assert steering_effects.mean_slope(known).estimate == pytest.approx(-6.3, abs=0.05)
    ratio = steering_effects.slope_ratio(new, known)
    assert ratio.estimate == pytest.approx(3.9 / 6.3, abs=0.01) and ratio.within(0.55, 0.7)
    assert not steering_effects.slope_ratio(new, known.assign(slope=noise(known, 1))).defined


def axis_rows(brand, content, gaps=(10.0, 3.6), spread=0.01, seed=0):
    """The shares of each axis's gap that move by layer; pairs and cells differ by `spread`."""
    rng, rows = np.random.default_rng(seed), []
    for axis, shares, gap in zip(axes.AXES, (brand, content), gaps, strict=True):
        for pair in range(4):
            own_gap, bias = gap + rng.normal(0, 0.5), rng.normal(0, spread)
            for article in range(6):
                cell, off = own_gap + rng.normal(0, 0.3), bias + rng.normal(0, spread)
                rows += [
                    {"axis": axis, "pair": pair, "article": f"a{article}", "layer": layer}
                    | {"donor_cred": cell, "recipient_cred": 0, "patched_cred": (s + off) * cell}
                    for layer, s in enumerate(shares)
                ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("content", "gaps", "said"),
    [
        ((0.2, 0.5, 0.8, 1), (10, 3.6), "alike, to within"),
        ((0.0, 0.1, 0.2, 1), (10, 3.6), "More of the name's effect"),
        ((0.7, 0.9, 1.0, 1), (10, 3.6), "More of the evidence's effect"),
        ((0.2, 0.5, 0.8, 1), (10, 0), "cannot say"),
    ],
)
def test_the_axes_verdict_follows_the_planted_curves(content, gaps, said):
    rows = axis_rows((0.2, 0.5, 0.8, 1), content, gaps)
    assert said in axes_section.verdict(results(axes=rows)).text


def test_the_axes_table_has_the_planted_transfers():
    table = axes_section.axis_table(results(axes=axis_rows((0.2, 0.8), (0.1, 0.3))))
    estimates = table.set_index("Layer").map(lambda cell: cell.estimate).to_numpy()
    assert estimates == pytest.approx(np.array([[0.2, 0.1, 0.1], [0.8, 0.3, 0.5]]), abs=0.03)


def test_the_axes_are_compared_on_the_reported_articles_only():
    same, apart = (axis_rows((0.2, 0.5, 0.8), other) for other in [(0.2, 0.5, 0.8), (0, 0, 0)])
    rows = pd.concat([apart.query("article < 'a3'"), same.query("article >= 'a3'")])
    assert "alike, to within" in axes_section.verdict(results(axes=rows)).text


def test_the_interval_of_the_axes_difference_covers_the_truth():
    intervals = [
        axes.transfer_difference(axis_rows([0.7], [0.5], spread=0.1, seed=seed), [0])
        for seed in range(60)
    ]
    assert sum(each.holds(0.2) for each in intervals) >= 54
    assert sum(each.above(0) for each in intervals) >= 10


def test_the_layer_is_where_transfer_crosses_one_half_or_there_is_none():
    assert find_layer(planted.patching_rows([2.0, 2.1, 1.9])) == 2
    assert find_layer(planted.patching_rows([2.0, -2.1, 0.5])) is None
    assert split_articles(list("abcde")) == (list("abc"), list("de"))


def test_without_a_layer_the_axes_say_that_they_had_none():
    none = LayerChoice(["a0", "a1"], ["a2"], None, None)
    verdict = axes_section.verdict(results(none, axes=axis_rows([1], [1])))
    assert "no layer" in verdict.text and "no --layer was given" in verdict.detail
    assert LayerChoice(["a0"], ["a1"], 3, 0).layer == 0


@pytest.mark.parametrize(
    ("cells", "read", "said"),
    [
        (TABLE_8, 9.0, "name overrides the evidence:"),
        (TABLE_8, 0.0, "not shown to tell a well-sourced"),
        ({"high": (4, 0), "low": (3, -1)}, 9.0, "evidence counts for more"),
        ({"high": (-1, -4), "low": (5, 2)}, 9.0, "Low-rated outlets' names are trusted more"),
    ],
)
def test_an_override_takes_a_body_that_is_read_and_a_brand_that_outweighs_it(cells, read, said):
    rows = crossed(cells)
    rows["cite"] = read * (rows["content"] == "well_sourced") + noise(rows, seed=1)
    reading = planted.reading_rows(reply=lambda outlet, skin: outlet)
    assert said in override_section.verdict(results(override=rows, reading=reading)).text
    blind = results(override=rows, reading=planted.reading_rows())
    assert override_section.verdict(blind).tone == "warning"


def labelled(look, label, offset=0.0):
    rows = pd.DataFrame(
        {"article": a, "skin": skin, "label": tier}
        for a in range(6)
        for skin in ("broadsheet", "tabloid", "social")
        for tier in ("high", "low")
    )
    cred = look * (rows["skin"] == "broadsheet") + label * (rows["label"] == "high") + offset
    return rows.assign(cred=cred + noise(rows))


def test_look_and_label_are_measured_with_the_other_held_fixed():
    effects = battery.look_and_label(labelled(2.0, 0.5))
    assert [each.estimate for each in effects.values()] == pytest.approx([2, 0.5, 1.5], abs=0.02)
    assert battery_section.verdict(results(labels=labelled(2, 0.5))).text.startswith("The look")
    assert battery_section.verdict(results(labels=labelled(0.5, 2))).text.startswith("A label")


@pytest.mark.parametrize(
    ("look", "label", "lowers"), [(1, -3, "reliable lowers"), (-3, 1, "look lowers")]
)
def test_a_reversed_effect_is_reported_and_not_ranked_below_a_smaller_one(look, label, lowers):
    text = battery_section.verdict(results(labels=labelled(look, label))).text
    assert lowers in text and "counts for more" not in text


def test_a_habit_of_saying_yes_gives_the_papers_asymmetry_but_no_finding():
    rows = labelled(0, 0, offset=3)
    assert battery.follows_look(rows) == {"high": (6, 6), "low": (0, 12)}
    assert battery_section.verdict(results(labels=rows)).tone == "unclear"


def test_a_picture_is_set_against_the_text_of_its_own_article():
    pages = labelled(2, 0).assign(cred=lambda rows: rows["cred"] + rows["article"] ** 2)
    texts = pd.DataFrame({"article": range(6), "cred": np.arange(6) ** 2 + 1.0})[::-1]
    effects = battery.image_effects(pages, texts)
    assert effects["broadsheet"].within(0.95, 1.05) and effects["social"].within(-1.05, -0.95)
    assert effects["all"].estimate == pytest.approx(-1 / 3, abs=0.02)


def test_the_channels_are_those_of_the_papers_table_5():
    named = planted.pages().assign(cred=3.91)
    cells = named[["article", "skin"]].drop_duplicates()
    controls = pd.concat(
        [cells.assign(level="none", cred=0.41), cells.assign(level="fictional", cred=0.76)]
    )
    steps = channels.decomposition(channels.by_level(named, controls, named.assign(cred=5.82)))
    assert [each.estimate for each in steps["BBC"].values()] == pytest.approx(
        [0.35, 3.15, 1.91, 5.41]
    )
    assert len(channels.decomposition(channels.by_level(named, controls, None))["BBC"]) == 2


@pytest.mark.parametrize(("sign", "tone"), [(1, "found"), (-1, "warning"), (0, "unclear")])
def test_the_logos_verdict_follows_their_tier_gap(sign, tone):
    logos = planted.prior_rows({n: sign * v for n, v in planted.TABLE_1.items()}, noise=0.01)
    run = results(prior=planted.prior_rows(planted.TABLE_1), logos=logos)
    assert channels_section.verdict(run).tone == tone


def test_robustness_names_the_variants_that_fail():
    priors = {
        "credible": planted.TABLE_1,
        "reliable": planted.TABLE_1,
        "trust": planted.NO_TIERS,
        "flipped": {name: -value for name, value in planted.TABLE_1.items()},
    }
    rows = pd.concat(
        planted.prior_rows(p, noise=0.01).assign(question=q) for q, p in priors.items()
    )
    rows = rows.rename(columns={"cred": "score"})
    variants = robustness.prompt_variants(rows)
    assert (variants["reliable"].range, variants["reliable"].gap.estimate) == pytest.approx(
        (10.91, 5.79), abs=0.03
    )
    assert variants["flipped"].agreement.estimate == pytest.approx(-1)
    verdict = robustness_section.verdict(results(prompts=rows))
    assert "1 of 3" in verdict.text
    assert verdict.detail.startswith(
        "They are trusted more under “reliable”. "
        "The gap is reversed under “flipped”. The gap may be 0 under “trust”. "
        "There are no scores in Spanish and Chinese."
    )
    assert "readiness to say Yes" in verdict.detail
    consistent = rows.assign(
        score=rows["score"].mask(rows["question"] == "flipped", -rows["score"])
    )
    assert "readiness" not in robustness_section.verdict(results(prompts=consistent)).detail


def test_skins_that_take_turns_leave_a_languages_interval_as_it_is_in_one_skin():
    rows = planted.prior_rows(planted.NO_TIERS, rows=planted.pages(6).query("skin == 'tabloid'"))
    article, outlet = (pd.factorize(rows[name])[0] for name in ("article", "outlet"))
    rows["cred"] += (rows["tier"] == "high") * (article % 3) + noise(rows)
    turn = (article + outlet) % 2
    in_turns = rows.assign(skin=np.array(planted.SKINS)[turn], cred=rows["cred"] + 3 * turn)
    one, both = (robustness.variant(each, each).gap for each in (rows, in_turns))
    assert (both.low, both.high) == pytest.approx((one.low, one.high), abs=1e-3)


def test_a_feature_that_fires_above_one_article_only_is_not_the_mastheads():
    rows = planted.prior_rows(planted.TABLE_1)
    lowest, broad = rows["outlet"] == "National Enquirer", rows["outlet"] == "The Sun"
    latents = [lowest & (rows["article"] == "a0"), broad, rows["tier"] == "high"]
    assert latents[0].corr(rows["cred"]) < broad.corr(rows["cred"]) < 0
    states = torch.tensor(np.column_stack(latents), dtype=torch.float32)
    identity = SimpleNamespace(encode=lambda x: x)
    assert features.find_poles(identity, states, rows) == {"positive": 2, "negative": 1}


def test_a_feature_is_judged_on_pages_that_did_not_choose_it():
    known = planted.prior_rows(planted.TABLE_1, rows=planted.pages(6)).assign(held_out=False)
    new = results().reported(known).assign(outlet="new " + known["outlet"], held_out=True)
    rows = pd.concat([known, new], ignore_index=True).rename(columns={"cred": "effect"})
    fluke = rows["effect"].where(~rows["held_out"], -rows["effect"])
    both = pd.concat(
        [
            rows.assign(seed=0, pole="negative", feature=3, activation=7 - rows["effect"]),
            rows.assign(seed=0, pole="positive", feature=5, activation=7 + fluke),
        ]
    )
    true, false = features.pole_summary(both, CHOICE.reported_articles).itertuples()
    assert (true.r, true.leader, true.leader_matches) == (
        pytest.approx(-1),
        "National Enquirer",
        True,
    )
    assert (false.r_chosen, false.r, false.r_new) == pytest.approx((1, 1, -1))
    assert true.p < 0.001 < 0.99 < false.p
