"""What the last release with run folders of version 2 stored.

`released.tar.xz` is what `git show d7c21cd:tests/version2/make.py` stores in a checkout of adad899.
The prompts, the study and the endpoint below are that script's.
"""

import tarfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch

import credmech as cm
from credmech.endpoints.connection import Connection
from credmech.store.runs import open_run, read_run
from credmech.study import Endpoint, Study
from tests.sae.data import SITE, hooked, sentences, tiny
from tests.store.passes import no_pass

pytestmark = pytest.mark.filterwarnings("ignore:.*was begun with")

PROMPTS = sentences(8)
CHATS = [cm.Prompt(text) for text in PROMPTS[:2]]
READOUT = cm.LogitDiff(" cat", " dog")
ENDPOINT = Endpoint("http://127.0.0.1/v1", "closed")
"""It is never reached: its replies are all saved."""


def doubled(model, prompts):
    return pd.DataFrame({"twice": 2 * cm.score(model, prompts, READOUT).numpy()})


def scores(run):
    run.table("scores", cm.measure, run.model, run.design, READOUT, chunk_size=4)


def later(run, scores):
    run.table("later", doubled, run.model, run.design, chunk_size=4)


STUDY = Study("mine", "Mine", lambda *_: pd.DataFrame({"prompt": PROMPTS}), [scores, later], [])


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).with_name("released.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def with_config_of(folder):
    """A config's digest follows the version of transformers, which may have moved on since."""
    config = read_run(folder).settings["model"]["config"]
    return mock.patch.object(
        tiny(), "describe", return_value=tiny().describe() | {"config": config}
    )


def test_a_study_is_read_and_then_computed_once_more(old):
    before = STUDY.read(old / "study").tables
    (old / "study/chunks/later.later/00000004.parquet").unlink()
    with with_config_of(old / "study"):
        after = STUDY.run(tiny(), old / "study").tables
        with no_pass():
            assert STUDY.run(tiny(), old / "study", only="scores").ran("later")
            STUDY.run(tiny(), old / "study")
    for name in ("scores", "later"):
        pd.testing.assert_frame_equal(after[name], before[name], atol=1e-4)
    assert read_run(old / "study").manifest.format_version == 3


def test_depends_on_still_holds_and_an_endpoint_is_asked_nothing_again(old):
    asking = mock.patch.object(Connection, "ask", side_effect=AssertionError("paid twice"))
    with asking, open_run(old / "sweep", "s", {}) as run:
        assert run.rows("squares", range(6), lambda _: 1 / 0, depends_on=2.5)["x"].sum() == 55
        assert ENDPOINT.replies(CHATS, 8, run)["answer"].tolist() == ["Yes", "Yes"]
        scores = ENDPOINT.measure(CHATS, cm.LogitDiff("Yes", "No"), run)["score"]
        assert scores.tolist() == pytest.approx([2.0794] * 2, abs=1e-4)
        with pytest.raises(cm.CredmechError, match="other inputs"):
            ENDPOINT.replies(CHATS, 9, run)


def test_directions_caches_and_saes_work_on_their_model_and_no_other(old):
    model, ramp = tiny(), cm.load_directions(old / "directions.safetensors")["ramp"]
    logits = hooked(model, PROMPTS[0], lambda h: h + 2 * ramp.unit)[0].logits[:, -1]
    torch.testing.assert_close(cm.logits(model, PROMPTS[0], cm.steer(ramp, 2)), logits)
    cm.diff_of_means(cm.load_result(old / "acts.safetensors"), cm.cache(model, "a cat", SITE))
    for edit in (cm.steer(ramp, 2), cm.splice(cm.load_sae(old / "sae"))):
        cm.score(model, PROMPTS[0], READOUT, edit)
        with pytest.raises(cm.CredmechError, match="another model's weights"):
            cm.score(tiny("llama"), PROMPTS[0], READOUT, edit)


def test_a_store_with_edits_and_noise_is_completed(old):
    ramp = cm.load_directions(old / "directions.safetensors")["ramp"]
    edits = [cm.steer(ramp, 2), cm.add_noise(SITE, 0.1, at=slice(1, None), seed=3)]
    store = cm.open_store(old / "store")
    rows = store[SITE]
    min((old / "store/shards").iterdir()).unlink()
    with with_config_of(old / "store"):
        whole = cm.collect(tiny(), PROMPTS, SITE, edits=edits, out=old / "store")
    torch.testing.assert_close(whole[SITE], rows, atol=1e-4, rtol=1e-4)
    assert whole.fingerprint == store.fingerprint
