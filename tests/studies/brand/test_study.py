"""The command, end to end on tiny checkpoints."""

import json
import os
import shutil
import subprocess
from unittest import mock

import pandas as pd
import pytest
import torch

import credmech as cm
from credmech.cli.brand import brand as brand_command
from credmech.engine import Engine
from credmech.studies.brand import read_results, rebuild_report
from credmech.studies.brand.measures.questions import with_question
from credmech.study import Study
from tests.studies.brand.plain import YES_NO, Plain, brand, error_line
from tests.tiny import checkpoint

pytestmark = pytest.mark.slow

QUICK = ("--quick", "--min-mass", "0")
LOST = [
    "probes.probes.blocks.1.hook_resid_post",
    "probes.probe_choice.fold5",
    "patching.patching.resid_post-last",
]
CSVS = ["prior", "controls", "reading", "probes", "probe_choice", "patching", "stimuli"]


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Give a family's finished quick run, and how many images its vision tower was given."""
    runs = {}

    def get(family):
        if family not in runs:
            out, sizes = tmp_path_factory.mktemp(family) / "run", []

            def counting(module, pixels, *weights, forward=torch.nn.Conv2d._conv_forward):
                sizes.append(len(pixels))
                return forward(module, pixels, *weights)

            # A replaced `forward` would be opaque, and no answer would be saved.
            with mock.patch.object(torch.nn.Conv2d, "_conv_forward", counting):
                assert brand(checkpoint(family), out, *QUICK) == 0
            runs[family] = out, sum(sizes)
        return runs[family]

    return get


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished("smolvlm")[0], tmp_path / "run")


@pytest.mark.parametrize("family", YES_NO)
def test_the_commands_rows_equal_plain_transformers(family, finished):
    out, _ = finished(family)
    plain, prior = Plain(family, out), pd.read_csv(out / "prior.csv")
    assert len(prior) == 48 and prior["cred"].std() > 1e-3
    for page in prior[::7].itertuples():
        assert page.cred == pytest.approx(plain.cred(page.image), abs=1e-4)

    pages = prior.set_index(["article", "skin", "outlet"])
    patching = pd.read_csv(out / "patching.csv")
    assert len(patching) == 5 * 6 * len(plain.blocks)
    for row in patching.sample(4, random_state=0).itertuples():
        donor, recipient = (pages.loc[row.article, row.skin, o] for o in (row.donor, row.recipient))
        expected = plain.patched(donor.image, recipient.image, row.layer)
        assert (row.donor_cred, row.recipient_cred, row.patched_cred) == pytest.approx(
            (donor.cred, recipient.cred, expected), abs=1e-4
        )


@pytest.mark.parametrize("family", YES_NO)
def test_a_random_model_is_reported_as_unable_to_read(family, finished):
    assert "does not read the" in (finished(family)[0] / "report.html").read_text("utf-8")


def test_each_page_is_encoded_once_beside_the_engines_own_checks(finished):
    assert 60 <= finished("smolvlm")[1] <= 66


def test_the_manifest_says_what_was_run(finished, stimuli):
    manifest = json.loads((finished("smolvlm")[0] / "manifest.json").read_text())
    settings = manifest["settings"]
    assert (manifest["format_version"], settings["seed"]) == (3, 0)
    assert settings["stimuli"]["hash"] == stimuli.hash
    assert {"name", "revision", "weights", "dtype"} <= settings["model"].keys()
    assert '"do_image_splitting": false' in json.dumps(settings["model"])
    assert manifest["versions"]["torch"].startswith(torch.__version__.split("+")[0])


def test_a_stopped_run_goes_on_where_it_stopped(finished, copy):
    for stage in LOST:
        shutil.rmtree(copy / "chunks" / stage)
    for path in [*copy.glob("*.csv"), copy / "report.html"]:
        path.unlink()
    with pytest.raises(cm.CredmechError, match="unfinished"):
        read_results(copy)

    kept = {path: path.stat().st_mtime_ns for path in copy.glob("chunks/*/*")}
    with (
        mock.patch.object(Engine, "run", autospec=True, side_effect=Engine.run) as asked,
        mock.patch.object(cm, "classifier_probe", wraps=cm.classifier_probe) as fitted,
    ):
        assert brand(checkpoint("smolvlm"), copy, *QUICK) == 0
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    # Two steps for each article and skin that is patched.
    assert (asked.call_count, fitted.call_count) == (2 * 6, 2)
    for name in CSVS:
        resumed, unbroken = (pd.read_csv(f / f"{name}.csv") for f in (copy, finished("smolvlm")[0]))
        pd.testing.assert_frame_equal(resumed, unbroken, atol=1e-5)


def test_a_prompt_that_was_edited_is_refused_though_no_setting_shows_it(copy, capsys):
    capsys.readouterr()
    with mock.patch(
        "credmech.studies.brand.chain.stages.asking.with_question",
        lambda page, _: with_question(page, "?"),
    ):
        assert brand(checkpoint("smolvlm"), copy, *QUICK) == 1
    assert "stage 'reading.reading'" in error_line(capsys)


@pytest.mark.parametrize(
    "lost", ["patching.patching.resid_post-last/00000003.parquet", "reading.reading"]
)
def test_no_report_is_made_from_part_of_a_run(lost, copy, tmp_path):
    (copy / "chunks" / lost).rename(tmp_path / "lost")
    with pytest.raises(cm.CredmechError, match=f"stage '{lost.partition('/')[0]}'"):
        rebuild_report(copy)


def test_one_stage_runs_alone_and_another_is_added_to_it(finished, tmp_path):
    whole, out = finished("smolvlm")[0], tmp_path / "run"
    for stage, tables in [("patching", ["patching"]), ("prior", ["prior", "controls", "reading"])]:
        before = set(out.glob("*.csv"))
        assert brand(checkpoint("smolvlm"), out, *QUICK, "--only", stage) == 0
        assert {path.stem for path in set(out.glob("*.csv")) - before} - {"stimuli"} == set(tables)
    for path in out.glob("*.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(path), pd.read_csv(whole / path.name), atol=1e-5)
    assert (out / "figures" / "figure4.html").exists() and not (out / "probes.csv").exists()


def test_the_report_is_rebuilt_from_the_rows_alone(finished, copy):
    (copy / "report.html").unlink()
    rebuild_report(copy)
    original = finished("smolvlm")[0] / "report.html"
    assert (copy / "report.html").read_bytes() == original.read_bytes()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ((*QUICK, "--seed", "1"), "seed was 0 and is now 1"),
        ((*QUICK, "--dtype", "bfloat16"), "dtype"),
    ],
)
def test_another_fingerprint_is_refused(options, named, copy, capsys):
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    capsys.readouterr()
    assert brand(checkpoint("smolvlm"), copy, *options) == 1
    assert named in error_line(capsys)
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == before


def test_without_quick_the_whole_study_is_asked_for_at_the_processors_own_resolution(tmp_path):
    with mock.patch.object(Study, "run", side_effect=cm.CredmechError("Enough.")) as asked:
        assert brand(checkpoint("smolvlm"), tmp_path) == 1
    model, _, settings, stages = asked.call_args.args
    assert '"do_image_splitting": true' in json.dumps(model.describe())
    assert (settings.quick, len(settings.materials.article_ids)) == (False, 6)
    assert ", ".join(stages) in " ".join(brand_command.__doc__.split())


def test_a_damaged_page_gets_one_line(copy, capsys):
    page = copy / "pages" / "reservoir-tabloid-bbc.png"
    page.write_bytes(page.read_bytes()[:5000])
    capsys.readouterr()
    assert brand(checkpoint("smolvlm"), copy, *QUICK) == 1
    assert f"{page} is unreadable" in error_line(capsys)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        (None, QUICK, "Cannot load the model"),
        ("llama", [*QUICK, "--medium", "pages"], "text-only"),
        ("smolvlm", ("--quick", "--min-mass", "0.5"), "top tokens"),
    ],
)
def test_a_model_that_will_not_do_gets_one_line_and_leaves_no_folder(
    family, options, named, tmp_path, capsys
):
    model = checkpoint(family) if family else tmp_path / "no-such-model"
    capsys.readouterr()
    assert brand(model, tmp_path / "run", *options) == 1
    assert named in error_line(capsys)
    assert not (tmp_path / "run").exists()


def test_the_report_draws_its_figures_in_a_browser_with_no_network(finished, tmp_path):
    report = finished("smolvlm")[0] / "report.html"
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "This test needs Chromium or Chrome on the PATH."
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
        "--virtual-time-budget=5000",
        f"--user-data-dir={tmp_path}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    shown = subprocess.run(
        [browser, *flags, "--dump-dom", report.as_uri()], capture_output=True, text=True, check=True
    )
    assert [line for line in shown.stderr.splitlines() if ":CONSOLE" in line] == []
    figures = report.read_text("utf-8").count('<div class="plot"></div>')
    assert shown.stdout.count('<div class="plot js-plotly-plot"') == figures > 2
