"""One model sharded over two processes on gloo. `sharded.py` has the cases."""

import json

import pytest
import torch

import credmech as cm
from credmech.study.command import ModelChoice
from tests.devices.sharded import CASES
from tests.launching import in_two_processes
from tests.tiny import checkpoint


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Each process's failures by case, and the launcher's errors."""
    folder = tmp_path_factory.mktemp("sharded")
    ended = in_two_processes("tests.devices.sharded", folder, timeout=600)
    failures = [json.loads(path.read_text()) for path in folder.glob("failures-*.json")]
    assert len(failures) == 2, ended.stderr
    return failures, ended.stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.mps.is_available(), reason="transformers refuses Apple's GPU")
@pytest.mark.parametrize("case", CASES)
def test_in_both_processes(case, launched):
    if torch.__version__ < "2.10" and ("bf16" in case or "fp32_head" in case):
        pytest.skip("torch 2.9 fails on a second sharded embedding in another dtype")
    by_process, errors = launched
    for failures in by_process:
        assert case in failures, errors
        assert failures[case] is None, failures[case]


def test_the_option_needs_a_launcher():
    with pytest.raises(cm.CredmechError, match="start it with torchrun"):
        ModelChoice(str(checkpoint("llama")), tensor_parallel=True).load()
