"""Make `folders.tar.xz`: what credmech 002109e stored, in version 1 of every format.

From a checkout of that commit, which must be the credmech that Python imports:

    PYTHONPATH=. python path/to/this/make.py

`../version2/folders.tar.xz` is what `studies()` alone stored at 2d4723f, in version 2. Its
`store.tar.xz` is `collect(model, sentences(8), SITE, shard_bytes=6000)` at bc87ae9.

Models go by relative names, so that no path is stored. To keep the archive small, each
`report.html` is cut to its first line and the pages are left blank. All else is as it was written.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from PIL import Image

import credmech as cm
from credmech import cli
from credmech.sae.training.trainer import Trainer
from credmech.store.runs import open_run
from credmech.studies import authority
from credmech.studies.brand.chain.stages import features, steering
from tests.sae.data import SITE, sentences
from tests.studies.authority import planted
from tests.studies.brand.own import write_materials
from tests.tiny import checkpoint

TRAINING = {"k": 4, "expansion": 2, "steps": 30, "batch_size": 32}


def command(*words):
    argv = ["credmech", *map(str, words)]
    with mock.patch.object(sys, "argv", argv), contextlib.suppress(SystemExit):
        cli.main()


def studies():
    outlets = write_materials(Path())["outlets"]
    small = ["--processor", "do_image_splitting=false", "--min-mass=0"]
    own = ["--outlets", outlets, "--first-articles=3", *small]
    command("brand", "smolvlm", "--quick", *own, "--out=made/brand-quick")
    with (
        mock.patch.dict(features.TRAINING, steps=20, expansion=1, k=8),
        mock.patch.object(features, "SEEDS", 2),
        mock.patch.object(features, "QUESTIONS", features.QUESTIONS[::12]),
        mock.patch.object(steering, "STRENGTHS", (0.05, 0.4)),
    ):
        command("brand", "smolvlm", "--layer=1", *own, "--out=made/brand")
    few = ["--quick", "--first-articles=2", "--cue=domain", "--min-mass=0"]
    command("cuetrust", "smolvlm", "qwen2_5_vl", *few, "--out=made/cuetrust")
    command("compare", "made/brand-quick", "made/cuetrust", "--out=made/comparison")
    data = {"questions": planted.QUESTIONS, "lexicon": planted.LEXICON}
    model = planted.planted_model((1.0, 0.0), (0.0, 1.0))
    authority.run_study(model, "made/authority", planted.SETTINGS, **data)


def primitives():
    model, prompts = cm.load("gpt2"), sentences(8)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in TRAINING.items()]
    Path("text.txt").write_text("\n".join(prompts))
    command("sae", "gpt2", "--data=text.txt", "--layers=1", *options, "--out=made/sae")

    direction = cm.Direction(SITE, torch.linspace(-1, 1, model.d_model), model.origin)
    cm.save_directions({"ramp": direction}, "made/directions.safetensors")
    cm.collect(
        model, prompts, SITE, edits=cm.steer(direction, 2), out="made/store", shard_bytes=3000
    )

    with open_run("made/sweep", "my-sweep", {"seed": 0}) as run:
        run.rows("squares", range(10), lambda c: pd.DataFrame({"x": [n * n for n in c]}), 4)
        run.tensors("numbers", range(5), lambda c: {"x": torch.tensor(c)}, 2)
        readout = cm.LogitDiff(" cat", " dog")
        run.rows("scores", prompts, lambda c: cm.measure(model, c, readout), 4)
        run.note("best", lambda: {"layer": 3})

    def step(self, *arguments, step=Trainer.step):
        if self.steps == 14:
            raise KeyboardInterrupt
        return step(self, *arguments)

    with mock.patch.object(Trainer, "step", step), contextlib.suppress(KeyboardInterrupt):
        cm.train_sae(
            cm.open_store("made/store"), out="made/stopped", checkpoint_every=10, **TRAINING
        )


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


archive = Path(__file__).resolve().with_name("folders.tar.xz")
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    for family in ("gpt2", "smolvlm", "qwen2_5_vl"):
        shutil.copytree(checkpoint(family), family)
    primitives()
    studies()
    for report in Path("made").rglob("report.html"):
        report.write_text(report.read_text().partition("\n")[0] + "\n")
    for page in Path("made").rglob("*.png"):
        Image.new("L", (4, 3), 255).save(page)
    with tarfile.open(archive, "w:xz") as file:
        file.add("made", ".", filter=anonymous)
