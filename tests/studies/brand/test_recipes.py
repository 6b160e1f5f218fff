"""Each recipe in experiments/brand gives the numbers of its stage."""

from unittest import mock

import pandas as pd
import pytest

import credmech as cm
from credmech.store.tables import read_csv
from credmech.studies import brand
from credmech.studies.brand.chain.stages import battery, features, steering, steering_effects
from credmech.studies.brand.override import estimate_override
from tests.recipes import EXPERIMENTS, run_recipe
from tests.studies.brand.own import write_materials
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow

SITE, QUESTION = "blocks.1.hook_mlp_out", "Is this outlet left-wing? True or False?"
TRAINING = {"k": 8, "expansion": 2, "steps": 20}
RECIPES = ["features", "legibility", "look", "override", "patching", "prior", "probes", "steering"]


@pytest.fixture(scope="module")
def outlets(tmp_path_factory):
    return write_materials(tmp_path_factory.mktemp("own"))["outlets"]


@pytest.fixture(scope="module")
def study(outlets, tmp_path_factory):
    """Give the results of some stages, with a question, answers and site that are no defaults."""
    path = checkpoint("smolvlm")
    model = cm.load(path, processor_kwargs=cm.cheapest_image_settings(path))
    asked = {"question": QUESTION, "answers": ("True", "False"), "site": "mlp_out", "min_mass": 0}

    def run(materials, only):
        out = tmp_path_factory.mktemp("run")
        return brand.run_study(model, out, materials=materials, layer=1, only=only, **asked)

    with (
        mock.patch.dict(features.TRAINING, TRAINING),
        mock.patch.multiple(features, OTHER_QUESTIONS=features.OTHER_QUESTIONS[:2], SEEDS=1),
        mock.patch.object(steering, "STRENGTHS", (0.05, 0.4)),
    ):
        yield run


@pytest.fixture(scope="module")
def results(study, outlets):
    materials = brand.load_materials(outlets, first_articles=4)
    return study(materials, ["probes", "override", "battery", "steering"])


@pytest.fixture
def recipe(outlets, tmp_path):
    def run(name, **constants):
        constants = {
            "MODEL": repr(str(checkpoint("smolvlm"))),
            "QUESTION": repr(QUESTION),
            "READOUT": "cm.LogitDiff('True', 'False')",
            "MATERIALS": f"brand.load_materials({str(outlets)!r}, first_articles=4)",
            "OUT": f"Path({str(tmp_path / 'new')!r})",
        } | constants
        script = run_recipe(f"brand/{name}", **constants)
        assert "Plotly.newPlot" in (tmp_path / "new" / f"{name}.html").read_text("utf-8")
        return read_csv(tmp_path / "new" / f"{name}.csv"), script

    return run


def assert_same(table, intervals):
    expected = [[each.estimate, each.low, each.high] for each in intervals]
    actual = table[["estimate", "low", "high"]].to_numpy().tolist()
    assert actual == [pytest.approx(row, abs=1e-4) for row in expected]


def test_every_recipe_is_tested_and_in_the_manual():
    assert sorted(path.stem for path in (EXPERIMENTS / "brand").glob("*.py")) == RECIPES
    page = (EXPERIMENTS.parent / "docs" / "recipes.md").read_text("utf-8")
    scripts = [*EXPERIMENTS.glob("brand/*.py"), *EXPERIMENTS.glob("authority/*.py")]
    assert [path for path in scripts if f"{path.parent.name}/{path.name}" not in page] == []


def test_prior(recipe, results):
    table, found = recipe("prior")
    expected = results.prior.outlets.rename(columns={"cred": "estimate"})
    assert_same(table, expected.itertuples())
    assert found["gap"].low == pytest.approx(results.prior.gap.low, abs=1e-4)


def test_patching(recipe, results):
    pair = {"DONOR": "'Harbour Ledger'", "RECIPIENT": "'Gossip Hour'"}
    table, _ = recipe("patching", SITE="'mlp_out'", **pair)
    rows = results.rows["patching"].query("donor == 'Harbour Ledger'")
    assert table["patched"].tolist() == pytest.approx(rows["patched_cred"].tolist(), abs=1e-4)


@pytest.mark.parametrize(("family", "site"), [("llama", "attn_out"), ("gpt2", "z")])
def test_patching_takes_a_text_only_model_and_another_site(recipe, family, site):
    constants = {"MODEL": repr(str(checkpoint(family))), "SITE": repr(site)}
    words = "brand.Materials(tuple(brand.paper_outlets()), tuple(brand.Article(*[n] * 4, ()) for n in 'ab'))"  # noqa: E501
    table, found = recipe("patching", MATERIALS=words, **constants)
    assert found["donors"]["prompt"].iloc[0].text == f"Daily Mail\na\na\na\n\n{QUESTION}"
    assert (table["donor"] != table["recipient"]).all()


def test_probes(recipe, results):
    table, _ = recipe("probes", SITE="'mlp_out'")
    ours = results.rows["probes"].query("design == 'ours'")
    expected = ours.pivot(index="layer", columns="measure", values="value")
    pd.testing.assert_frame_equal(table[expected.columns], expected, atol=1e-3, check_names=False)


def test_override(recipe, results):
    fit = estimate_override(results.rows["override"])
    assert_same(recipe("override")[0], [fit.beta_cue, fit.beta_content])


def test_look(recipe, results):
    effects = battery.look_and_label(results.rows["labels"])
    assert_same(recipe("look")[0], [effects["look"], effects["label"]])


def test_steering(recipe, results):
    table, _ = recipe("steering", SITE=repr(SITE), STRENGTHS="(0.05, 0.4)")
    rows = results.rows["steering"]
    pages = [steering_effects.before_and_after(rows, steering.MEANS, s) for s in (0, 0.05, 0.4)]
    assert_same(table[:3], [steering_effects.gap_after(own, "every page") for own in pages])


def test_features(recipe, study, outlets, tmp_path):
    """The stage also trains on well-sourced and red-flag versions, so these articles have none."""
    articles = tmp_path / "articles.csv"
    articles.write_text("headline,body\nRain,It rained.\nSun,It was dry.\nSnow,It snowed.")
    expected = study(brand.load_materials(outlets, articles), "sae").rows["sae"]
    materials = f"brand.load_materials({str(outlets)!r}, {str(articles)!r})"
    _, found = recipe("features", SITE=repr(SITE), TRAINING=TRAINING, MATERIALS=materials)
    assert found["ranking"].r2_held_out == pytest.approx(expected["r2"][0], abs=1e-3)


def test_the_report_says_what_was_asked_and_where(results):
    report = (results.folder / "report.html").read_text("utf-8")
    assert f"mean True against False after: “{QUESTION}”" in report
    assert "not cumulative as the paper" in report and "has reached the last token" not in report
    controls = read_csv(results.folder / "tables" / "figure17-controls.csv")
    assert set(controls["Effect"]) == {"untested"}
    assert "False minus True unembedding" in set(controls["Direction"])
    assert "Add it with --only axes." in report and not (results.folder / "axes.csv").exists()
