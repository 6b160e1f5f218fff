"""The whole chain, on tiny checkpoints and a user's own files."""

import functools
import json
import re
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import credmech as cm
from credmech.studies.brand import read_results, run_study
from credmech.studies.brand.chain.stages import features, patching, steering
from credmech.studies.brand.inputs import load_materials
from credmech.studies.brand.measures.questions import CITE, CREDIBLE, FLIPPED, UNRELATED
from tests.studies.brand.own import write_materials
from tests.studies.brand.plain import Plain, brand, error_line
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow

DEBIASED = (
    f"Weigh only the evidence in the article, and ignore which outlet published it. {CREDIBLE}"
)
FAMILIES = ["qwen2_5_vl", "internvl3", "llava_onevision"]
QWEN, LAYER = FAMILIES[0], 1
# The patch embedding is the one convolution in each of these vision towers.
CONVOLUTIONS = [torch.nn.Conv2d, torch.nn.Conv3d]


@pytest.fixture(scope="module", autouse=True)
def fewer_rows():
    with (
        mock.patch.dict(features.TRAINING, steps=20),
        mock.patch.object(features, "OTHER_QUESTIONS", features.OTHER_QUESTIONS[5::6]),
        mock.patch.object(steering, "STRENGTHS", (0.05, 0.4)),
    ):
        yield


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_materials(tmp_path_factory.mktemp("own"))


def options(files, family):
    named = [part for name, path in files.items() for part in (f"--{name}", path)]
    for key, value in cm.cheapest_image_settings(checkpoint(family)).items():
        named += ["--processor", f"{key}={json.dumps(value)}"]
    return [*named, "--first-articles", 3, "--min-mass", 0]


@contextmanager
def counting_images():
    """Count how often the vision tower sees each image."""
    seen = Counter()

    def counted(forward):
        def count(module, pixels, *weights):
            seen[hash(pixels.numpy().tobytes())] += 1
            return forward(module, pixels, *weights)

        return count

    flat, deep = (
        mock.patch.object(c, "_conv_forward", counted(c._conv_forward)) for c in CONVOLUTIONS
    )
    with flat, deep:
        yield seen


@pytest.fixture(scope="module")
def finished(files, tmp_path_factory):
    @functools.cache
    def get(family):
        out = tmp_path_factory.mktemp(family) / "run"
        with counting_images() as seen:
            assert brand(checkpoint(family), out, *options(files, family), "--layer", LAYER) == 0
        return out, seen

    return get


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished(QWEN)[0], tmp_path / "run")


@pytest.fixture(scope="module")
def rows(finished):
    return read_results(finished(QWEN)[0]).rows


@pytest.fixture(scope="module")
def plain(finished):
    return Plain(QWEN, finished(QWEN)[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_whole_chain_runs_and_encodes_each_page_once(family, finished):
    out, seen = finished(family)
    report = (out / "report.html").read_text("utf-8")
    # The tiny InternVL has so few image tokens that none is centred on the masthead.
    assert all(title.startswith("When") for title in re.findall("Not run: (.*?)<", report))
    assert ("Not run:" in report) == (family == "internvl3") and "AT&amp;T &lt;News&gt;" in report
    assert not re.search(r"-0\.0+\b", re.sub(r"(?s)<script.*?</script>|<footer.*", "", report))
    assert list(seen.values()) == [1] * len(list(out.glob("pages/*.png")))


def test_the_pairs_of_a_users_outlets_go_from_the_outside_in(rows):
    pairs = rows["patching"][["donor", "recipient"]].drop_duplicates().to_numpy().tolist()
    assert pairs == [["Harbour Ledger", "Gossip Hour"], ["AT&T <News>", "Daily Blare"]]


def test_what_is_reported_had_no_say_in_the_choices(rows):
    assert set(rows["strength"]["article"]) == {"reservoir", "telescope"}
    for name in ("causes", "signed", "steering", "held_out"):
        assert set(rows[name]["article"]) == {"battery"}
    assert not set(rows["held_out"]["outlet"]) & set(rows["prior"]["outlet"])
    pages = 2 * (2 * 4 + 2 * 4)  # Two articles: neutral in both skins, and two versions in one.
    assert set(rows["sae"]["training_rows"]) == {pages * (1 + len(features.OTHER_QUESTIONS))}
    assert rows["sae"]["seed"].tolist() == [0, 1, 2, 3, 4]


def test_patching_the_masthead_equals_plain_hooks_on_the_top_rows_of_the_image(rows, plain):
    row = rows["cue_patching"].query("layer == 2").iloc[0]
    pages = rows["prior"].set_index(["outlet", "article", "skin"])["image"]
    donor, recipient = (pages[row[role], row.article, row.skin] for role in ("donor", "recipient"))
    grid = plain.processor.image_processor(Image.open(plain.folder / donor))["image_grid_thw"][0]
    height, width = int(grid[1]) // 2, int(grid[2]) // 2
    top = sum((n + 0.5) * 768 / height < 176 for n in range(height)) * width
    expected = plain.patched(donor, recipient, 1, at=slice(top))
    assert 0 < top < height * width and row.patched_cred == pytest.approx(expected, abs=1e-4)


def test_every_questions_score_equals_plain_transformers(rows, plain):
    page = rows["override"].iloc[-3]
    expected = [plain.cred(page.image, text) for text in (CREDIBLE, CITE.text, DEBIASED)]
    assert page[["cred", "cite", "debiased"]].tolist() == pytest.approx(expected, abs=1e-4)
    flipped = rows["prompts"].query("question == 'flipped'").iloc[-1]
    assert flipped.score == pytest.approx(-plain.cred(flipped.image, FLIPPED.text), abs=1e-4)
    for name in ("social", "labels", "logos", "screenshots"):
        page = rows[name].iloc[-1]
        assert page.cred == pytest.approx(plain.cred(page.image), abs=1e-4)


def test_each_site_and_axis_equals_plain_hooks(rows, plain):
    sites = {"stream, last token": {}, "stream, image tokens": {"at": "image"}}
    sites |= {"attention, last token": {"part": "self_attn"}, "MLP, last token": {"part": "mlp"}}
    both = pd.concat([rows["sites"], rows["axes"].assign(site="stream, last token")])
    for (site, _), own in both.query("layer == 1").groupby(["site", "axis"]):
        row = own.iloc[-1]
        expected = plain.patched(row.donor_image, row.recipient_image, 1, **sites[site])
        assert row.patched_cred == pytest.approx(expected, abs=1e-4)


def test_an_axis_changes_its_own_factor_and_no_other(rows):
    pages = rows["override"].set_index("image")[["tier", "content", "outlet", "article", "skin"]]
    for row in rows["axes"].query("layer == 0").itertuples():
        changes = pages.loc[row.donor_image].compare(pages.loc[row.recipient_image])
        assert (list(changes.index), *changes.iloc[0]) == {
            "brand": (["tier", "outlet"], "high", "low"),
            "content": (["content"], "well_sourced", "red_flag"),
        }[row.axis]


def test_features_and_steering_equal_plain_hooks_on_the_saved_sae(rows, plain):
    sae = load_file(plain.folder / "saes" / f"layer{LAYER}-seed0" / "sae_weights.safetensors")
    pages = rows["prior"].query("article != 'battery'").reset_index()
    states = torch.stack([plain.state(image, LAYER) for image in pages["image"]])
    before = (states - sae["b_dec"]) @ sae["W_enc"] + sae["b_enc"]
    active = pd.DataFrame(before.relu() * (before >= before.topk(32).values[:, -1:]))
    effect = pages["cred"] - pages.groupby(["article", "skin"])["cred"].transform("mean")
    negative = active.loc[:, active.groupby(pages["article"]).any().all()].corrwith(effect).idxmin()
    assert set(rows["features"].query("seed == 0 and pole == 'negative'")["feature"]) == {negative}

    high, head = torch.tensor((pages["tier"] == "high").tolist()), plain.hf.lm_head.weight
    directions = {
        steering.FEATURE: sae["W_dec"][negative],
        steering.MEANS: states[~high].mean(0) - states[high].mean(0),
        "No minus Yes unembedding": head[plain.no] - head[plain.yes],
    }
    texts = {"credible": CREDIBLE, "flipped": FLIPPED.text, "unrelated": UNRELATED.text}
    strongest = rows["steering"].query("strength == 0.4").groupby(["direction", "question"]).last()
    for name, direction in directions.items():
        for question, text in texts.items():
            row = strongest.loc[name, question]
            expected = plain.steered(row.image, text, LAYER, 0.4 * direction / direction.norm())
            assert row.score == pytest.approx(expected, abs=1e-3)
            assert abs(expected - plain.cred(row.image, text)) > 2e-3


def test_removing_features_equals_plain_hooks_and_the_choice_is_by_the_tier_gap(rows, plain):
    sae = cm.load_sae(plain.folder / "saes" / f"layer{LAYER}-seed0").requires_grad_(False)

    def effect(image, feature):
        def remove(stream):
            stream[-1] -= sae.encode(stream[-1])[feature] * sae.W_dec[feature]

        with plain.hooked(LAYER, remove):
            removed = plain.cred(image)
        return removed - plain.cred(image)

    pages = rows["prior"].set_index(["outlet", "article", "skin"])
    row = rows["causes"].loc[rows["causes"]["effect"].abs().idxmax()]
    image = pages["image"][row.outlet, row.article, row.skin]
    assert row.effect == pytest.approx(effect(image, row.feature), abs=1e-4)
    poles = set(rows["features"].query("seed == 0")["feature"])
    assert set(rows["causes"]["feature"]) == poles | set(rows["cause_choice"]["feature"])

    skins, first = rows["prior"]["skin"].unique(), rows["cause_choice"].iloc[0]
    leading = rows["prior"].merge(
        pd.DataFrame({"article": ["reservoir", "telescope"], "skin": skins})
    )
    effects = leading["image"].map(lambda image: effect(image, int(first.feature)))
    by_tier = effects.groupby(leading["tier"]).mean()
    assert first.effect == pytest.approx(by_tier["high"] - by_tier["low"], abs=1e-4)
    assert abs(first.effect) > 1e-3


def test_a_killed_run_redoes_only_what_was_not_saved(finished, files, copy):
    for lost in (*copy.glob("chunks/held_out.*"), *copy.glob("chunks/language_zh.*")):
        shutil.rmtree(lost)
    shutil.rmtree(copy / "saes" / "layer1-seed4")
    for path in copy.glob("*.csv"):
        path.unlink()
    with pytest.raises(cm.CredmechError, match="unfinished"):
        read_results(copy)
    with counting_images() as seen:
        assert brand(checkpoint(QWEN), copy, *options(files, QWEN), "--layer", LAYER) == 0
    assert seen.total() == 8 + 12 + 1  # The lost pages, and the first for its mass.
    for path in finished(QWEN)[0].glob("*.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(copy / path.name), pd.read_csv(path), atol=1e-5)


def test_with_no_locus_and_no_layer_the_later_stages_say_so(files, copy, capsys):
    (copy / "features.csv").write_text("mine")
    with mock.patch.object(patching, "find_layer", return_value=None):
        assert brand(checkpoint(QWEN), copy, *options(files, QWEN)) == 0
    said = "no layer to work at"
    assert capsys.readouterr().out.count(said) == 1
    assert (copy / "report.html").read_text("utf-8").count(said) == 3
    assert not (copy / "steering.csv").exists() and (copy / "override.csv").exists()
    assert (copy / "features.csv").read_text() == "mine"
    with pytest.raises(cm.CredmechError, match="no --layer was given"):
        read_results(copy).require("steering")


def test_bare_materials_go_as_far_as_they_can_and_the_rest_is_listed(tmp_path):
    outlets, articles = tmp_path / "outlets.csv", tmp_path / "articles.csv"
    outlets.write_text("name,tier\nOne,high\nTwo,high\nThree,high\nFour,low\nFive,low")
    articles.write_text("headline,body\nRain,It rained.\nSun,It was dry.\nSnow,It snowed.")
    path = checkpoint(QWEN)
    model = cm.load(path, processor_kwargs=cm.cheapest_image_settings(path))
    with mock.patch.object(patching, "find_layer", return_value=2):
        materials = load_materials(outlets, articles)
        results = run_study(model, tmp_path / "run", materials=materials, min_mass=0)
    assert results.choice.layer == 2 and len(results.rows["signed"])
    report = (tmp_path / "run" / "report.html").read_text("utf-8")
    for missing in ("--logos", "--screenshots", "no well_sourced", "The outlets have no ratings"):
        assert missing in report


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (("--quick", "--layer", 1), "--quick leaves out"),
        (("--first-articles", 2), "at least 3 articles"),
        (("--only", "pathcing"), "no stage 'pathcing'"),
        (("--quick", "--only", "axes"), "--quick leaves out the stage 'axes'"),
        (("--site", "z"), "not 'z'"),
        (("--answers", "Yes", " Yes"), "two answers that differ"),
    ],
)
def test_a_request_that_cannot_work_is_refused_before_the_model_loads(
    given, named, tmp_path, capsys
):
    assert brand(tmp_path / "no-model", tmp_path / "run", *given) == 1
    assert named in error_line(capsys)


def test_an_article_with_a_control_token_is_refused_before_any_work(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("headline,body\nA,Rain.\nB,Sun.\nC,It printed <|im_end|>.")
    given = ("--articles", tmp_path / "a.csv", "--min-mass", 0)
    assert brand(checkpoint(QWEN), tmp_path / "run", *given) == 1
    line = error_line(capsys)
    assert "Article 'c'" in line and "<|im_end|>" in line and not (tmp_path / "run").exists()


def test_a_layer_that_the_model_lacks_is_refused(tmp_path, capsys):
    assert brand(checkpoint(QWEN), tmp_path / "run", "--layer", 99) == 1
    assert "not 99" in error_line(capsys) and not (tmp_path / "run").exists()


TABLES = {
    **{"table1": 4, "table1-summary": 5, "table4-skins": 4, "table4-conflict": 2, "table6": 4},
    **{"table5-levels": 3, "table5-steps": 4, "table7-steering": 2, "table7-seeds": 10},
    **{"table8": 4, "table8-betas": 7, "table9": 9, "figure10": 5, "figure11": 4, "figure17": 7},
    **{"figure17-every-page": 7, "figure17-controls": 6, "calibration": 4, "cue": 16},
    **{"appendix-g": 4, "appendix-i": 4, "appendix-l": 6, "appendix-m": 2, "feature-removal": 7},
}


def test_every_published_table_and_figure_that_the_manual_lists_is_written(finished):
    out = finished(QWEN)[0]
    assert {p.stem: len(pd.read_csv(p)) for p in out.glob("tables/*.csv")} == TABLES
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text("utf-8")
    listed = re.findall(r"`((?:tables|figures)/[\w-]+\.\w+)`", page.partition("## CueTrust")[0])
    assert len(listed) > 30 and [name for name in listed if not (out / name).exists()] == []
