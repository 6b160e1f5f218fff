"""What needs no second process. `tests/lab` has the rest, under torchrun."""

import pytest
import torch

from credmech.store import processes


@pytest.mark.parametrize(
    ("gpus", "on_this_machine", "expected"),
    [
        (8, 2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (3, 2, [[0], [1]]),
        (2, 3, [[0], [1], [0]]),
        (4, 1, [[0, 1, 2, 3]]),
        (0, 2, [[], []]),
    ],
)
def test_the_processes_of_a_machine_divide_its_gpus(monkeypatch, gpus, on_this_machine, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    assert processes.own_gpus() == list(range(gpus))
    monkeypatch.setenv("WORLD_SIZE", str(2 * on_this_machine))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(on_this_machine))
    for rank, gpus_of_rank in enumerate(expected):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert processes.own_gpus() == gpus_of_rank
