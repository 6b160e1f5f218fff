"""A command that resumes a folder loads its model as the run began."""

import shutil

import pytest
import torch
import transformers

import credmech as cm
from credmech.store.runs import open_run
from credmech.study import Study
from credmech.study.command import ModelChoice
from tests.studies.brand.plain import exit_code
from tests.study.test_runner import FRAME, scores
from tests.tiny import checkpoint

STUDY = Study("mine", "Mine", lambda *_: FRAME, [scores], [lambda results: []])


def test_a_run_keeps_its_precision_where_the_default_is_another(tmp_path, capsys):
    def command(*options):
        return exit_code(STUDY.main, checkpoint("gpt2"), "--out", tmp_path, *options)

    assert command("--dtype=bfloat16") == 0
    before = STUDY.read(tmp_path).tables["scores"]
    next(tmp_path.glob("chunks/scores.scores/00000003.*")).unlink()
    capsys.readouterr()
    assert command() == 0 and "in bfloat16 on cpu" in capsys.readouterr().err
    assert STUDY.read(tmp_path).tables["scores"].equals(before)
    assert command("--dtype=float32") == 1 and "leave out --dtype" in capsys.readouterr().err
    with pytest.raises(cm.CredmechError, match="dtype='bfloat16'"):
        STUDY.run(cm.load(checkpoint("gpt2")), tmp_path)


def test_a_checkpoints_own_precision_is_the_same_model_when_it_is_named(tmp_path):
    """A GPU begins a run with the first, and a command resumes it with the second."""
    folder = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    hf = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    hf.save_pretrained(folder)
    begun = cm.load(folder, dtype="auto").describe()
    with open_run(tmp_path / "run", "mine", {"model": begun}):
        pass
    resumed = ModelChoice(str(folder)).resuming(tmp_path / "run").load()
    assert resumed.dtype == torch.bfloat16 and resumed.describe() == begun


def test_each_model_of_a_shared_folder_keeps_its_own_precision(tmp_path):
    described = cm.load(checkpoint("gpt2")).describe()
    with open_run(tmp_path, "cuetrust", {}) as run:
        for name, dtype in [("a", "float16"), ("b", "bfloat16")]:
            model = described | {"name": f"models/{name}", "dtype": dtype}
            run.write_note(f"scores.{name}", {"settings": {"model": model}})
    names = ["models/a", "./models/b/", "models/c"]
    dtypes = [ModelChoice(name).resuming(tmp_path / "new", tmp_path).dtype for name in names]
    assert dtypes == ["float16", "bfloat16", None]
