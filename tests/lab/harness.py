"""Run real commands while logging each piece of work, and kill them on the way."""

import functools
import gc
import itertools
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from safetensors.torch import load_file

from credmech import cli
from credmech.activations.collecting import collect
from credmech.activations.shard_writer import ShardWriter
from credmech.engine import Engine
from credmech.sae.training.train import train_sae
from credmech.sae.training.trainer import Trainer
from credmech.store.runs import Run
from credmech.store.runs.engine_cache import current_cache
from tests.recipes import EXPERIMENTS
from tests.sae.data import sentences
from tests.studies.authority import planted
from tests.studies.brand.own import write_materials
from tests.tiny import checkpoint

CHECKPOINT_EVERY = 4
SHARD_BYTES = 2**14
NAMED_SOURCES = EXPERIMENTS / "examples" / "named_sources.py"


def commands(folder):
    """Each command's words but --out. Its questions, prompts and SAEs come in odd numbers."""
    model = planted.planted_model((1.0, 0.0), (0.0, 1.0))
    model.hf.save_pretrained(folder / "model")
    model.tokenizer.save_pretrained(folder / "model")
    items = [*planted.QUESTIONS.items[:28], *planted.QUESTIONS.items[-3:]]
    pd.DataFrame(items).drop(columns="aliases").to_csv(folder / "questions.csv")
    planted.LEXICON.table.to_csv(folder / "lexicon.csv")
    (folder / "text.txt").write_text("\n".join(sentences(121)))
    tables = ["--questions", folder / "questions.csv", "--lexicon", folder / "lexicon.csv"]
    training = ["--layers=0-2", "--k=4", "--expansion=2", "--steps=14", "--batch-size=32"]
    outlets = write_materials(folder)["outlets"]
    arguments = {
        "brand": [checkpoint("qwen2_5_vl"), "--outlets", outlets, "--quick", "--min-mass=0"],
        "cuetrust": [checkpoint("smolvlm"), "--quick", "--first-articles=2", "--min-mass=0"],
        "authority": [folder / "model", *tables, "--max-new-tokens", 2],
        "sae": [checkpoint("gpt2"), "--data", folder / "text.txt", *training],
    }
    arguments["sae"] += ["--checkpoint-every", CHECKPOINT_EVERY]
    arguments["named"] = [folder / "model", "--questions", folder / "questions.csv"]
    return {name: [name, *map(str, words)] for name, words in arguments.items()}


def run(words, out, log, on_piece=lambda piece: None):
    """Run a command and give its exit status. `log` gets a line as each piece of work begins."""
    training = []

    def say(kind, name, size):
        on_piece((kind, str(name)))
        with open(log, "a") as file:
            print(kind, name, size, sep="\t", file=file)

    def stage(method):
        def logged(self, name, items, compute, *more, **options):
            items = list(items)

            def computing(chunk):
                first = next(n for n, item in enumerate(items) if item is chunk[0])
                piece, cache = (
                    ("chunk", f"{name} from {first}", len(chunk)),
                    current_cache.get(),
                )
                if not (cache and cache.is_resumed):
                    say(*piece)
                    return compute(chunk)
                # A saved chunk is work only if it reaches the model.
                with mock.patch.object(
                    Engine, "run", autospec=True, side_effect=Engine.run
                ) as runs:
                    result = compute(chunk)
                if runs.called:
                    say(*piece)
                return result

            return method(self, name, items, computing, *more, **options)

        return logged

    def add(self, entry, add=ShardWriter.add):
        say("prompt", entry.prompt, max(rows.nbytes for rows in entry.values.values()))
        return add(self, entry)

    def train(store, site, **options):
        training[:] = site, options["seed"]
        return train_sae(store, site, **options)

    def step(self, *arguments, step=Trainer.step):
        say("step", [*training, self.steps], 1)
        return step(self, *arguments)

    command = cli.main
    if words[0] == "named":
        command, words = runpy.run_path(str(NAMED_SOURCES))["STUDY"].main, words[1:]
    small_shards = functools.partial(collect, shard_bytes=SHARD_BYTES)
    with (
        mock.patch.multiple(Run, rows=stage(Run.rows), tensors=stage(Run.tensors)),
        mock.patch.multiple(
            "credmech.studies.sae.study", collect_store=small_shards, train_sae=train
        ),
        mock.patch.object(ShardWriter, "add", add),
        mock.patch.object(Trainer, "step", step),
        mock.patch.object(sys, "argv", ["credmech", *words, "--out", str(out)]),
    ):
        Path(log).touch()
        try:
            command()
        except SystemExit as ended:
            return ended.code


def read_log(log):
    """The `kind`, `name` and `size` of each piece of work that was begun."""
    rows = [line.split("\t") for line in Path(log).read_text().splitlines()]
    return pd.DataFrame(rows, columns=["kind", "name", "size"]).astype({"size": int})


def start():
    """Set up the process that `run_killed` forks. Thread pools would not survive a fork."""
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def run_killed(words, out, log, piece, calls):
    """Run in a fork, and `kill -9` it `calls` function calls after that piece of work begins.

    With no `calls`, the kill comes when a file is next written, but not yet renamed. At the
    latest it comes as another piece begins, or as the command ends.
    """
    gc.freeze()  # Or the fork's collector would touch, and so copy, every page of the imports.
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    armed, left = False, itertools.count(calls or 0, -1)

    def kill(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def on_piece(begun):
        nonlocal armed
        if armed:
            kill()
        if armed := begun == piece:
            if calls is None:
                os.fsync = kill
            else:
                sys.setprofile(lambda *_: next(left) or kill())

    try:
        if run(words, out, log, on_piece) == 0 and armed:
            kill()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def assert_same_results(folder, expected):
    """Every table that a user reads, and every SAE and direction, to 1e-4."""
    for pattern in ("*.csv", "sae_weights.safetensors", "directions.safetensors", "report.html"):
        paths = sorted(path.relative_to(expected) for path in expected.rglob(pattern))
        assert sorted(path.relative_to(folder) for path in folder.rglob(pattern)) == paths
        assert paths or "safetensors" in pattern
        for path in paths:
            if path.suffix == ".csv":
                actual, wanted = (pd.read_csv(root / path) for root in (folder, expected))
                pd.testing.assert_frame_equal(actual, wanted, atol=1e-4, rtol=1e-3, obj=str(path))
            elif path.suffix == ".safetensors":
                actual, wanted = (load_file(root / path) for root in (folder, expected))
                torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=0)
