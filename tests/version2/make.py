"""Make `released.tar.xz`: what credmech adad899 stored, where a later version is otherwise.

From a checkout of that commit, which must be the credmech that Python imports:

    PYTHONPATH=. python path/to/this/make.py

`../version1/make.py` says how the other archives were made.
"""

import contextlib
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import torch

import credmech as cm
from credmech.endpoints.connection import Connection
from credmech.store.runs import open_run
from credmech.study import Endpoint, Study
from tests.mock_endpoint import listing, serving
from tests.sae.data import SITE, sentences
from tests.tiny import checkpoint

PROMPTS = sentences(8)
CHATS = [cm.Prompt(text) for text in PROMPTS[:2]]
READOUT = cm.LogitDiff(" cat", " dog")
ENDPOINT = Endpoint("http://127.0.0.1/v1", "closed")
"""It is never reached: the mock, whose port varies, answers for it."""


def doubled(model, prompts):
    return pd.DataFrame({"twice": 2 * cm.score(model, prompts, READOUT).numpy()})


def scores(run):
    run.table("scores", cm.measure, run.model, run.design, READOUT, chunk_size=4)


def later(run, scores):
    run.table("later", doubled, run.model, run.design, chunk_size=4)


STUDY = Study("mine", "Mine", lambda *_: pd.DataFrame({"prompt": PROMPTS}), [scores, later], [])


def squares(items):
    return pd.DataFrame({"x": [n * n for n in items]})


def make():
    model = cm.load("gpt2")
    STUDY.run(model, "made/study")
    Path("made/study/report.html").unlink()
    direction = cm.Direction(SITE, torch.linspace(-1, 1, model.d_model), model.origin)
    cm.save_directions({"ramp": direction}, "made/directions.safetensors")
    edits = [cm.steer(direction, 2), cm.add_noise(SITE, 0.1, at=slice(1, None), seed=3)]
    store = cm.collect(model, PROMPTS, SITE, edits=edits, out="made/store", shard_bytes=6000)
    cm.save_sae(cm.train_sae(store, k=4, expansion=1, steps=3), "made/sae")
    cm.cache(model, PROMPTS, SITE).save("made/acts.safetensors")

    with serving(lambda body: listing(body, {"Yes": 0.8, "No": 0.1})) as server:
        served = Endpoint(server.url, "closed")

        def init(self, endpoint, *more, init=Connection.__init__, **options):
            init(self, served, *more, **options)

        with (
            mock.patch.object(Connection, "__init__", init),
            open_run("made/sweep", "s", {}) as run,
        ):
            run.rows("squares", range(6), squares, 3, depends_on=2.5)
            ENDPOINT.replies(CHATS, 8, run)
            ENDPOINT.measure(CHATS, cm.LogitDiff("Yes", "No"), run)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("released.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(checkpoint("gpt2"), "gpt2")
        make()
        with tarfile.open(archive, "w:xz") as file:
            file.add("made", ".", filter=anonymous)
