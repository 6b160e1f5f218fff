import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import credmech as cm
from credmech.activations.shard_writer import ShardEntry, ShardWriter
from credmech.activations.shuffling import shuffled_batches
from credmech.activations.store import COMMAND
from credmech.store.runs import open_run

SITE = "blocks.0.hook_resid_post"


def write(folder, prompts, shard_bytes=4000, version=3):
    """A store of `(number, rows)` pairs, made with no model."""
    with open_run(folder, COMMAND, {"store_version": version, "sites": [SITE]}) as run:
        writer, count = ShardWriter(folder, shard_bytes), 0
        for number, rows in prompts:
            positions = torch.arange(len(rows))
            writer.add(ShardEntry(number, number, number, {}, positions, positions, {SITE: rows}))
            count += 1
        writer.flush()
        run.write_note("model", {"origin": cm.Origin("none").to_dict(), "n_layers": 1})
        run.write_note("prompts", count)
    return cm.open_store(folder)


@pytest.fixture
def store(tmp_path):
    """Row i holds the number i; the prompts differ in length and were written out of order."""
    prompts = torch.arange(1275.0)[:, None].expand(-1, 3).split(list(range(1, 51)))
    return write(tmp_path, [(i, prompts[i]) for i in np.random.default_rng(0).permutation(50)])


def test_rows_come_back_in_the_order_asked_for(store):
    assert store[SITE][:, 0].tolist() == list(range(1275))
    assert store.read(SITE, [900, 3, 900, 0])[:, 0].tolist() == [900, 3, 900, 0]
    assert store.provenance([5, 6]).to_numpy().tolist() == [[2, 2, 2], [3, 0, 0]]
    assert ("resid_post", -1) in store and "blocks.1.hook_resid_post" not in store
    with pytest.raises(cm.CredmechError, match="rows has -1"):
        store.read(SITE, [-1])
    with pytest.raises(KeyError, match="was not cached"):
        store["blocks.1.hook_resid_post"]


def test_an_epoch_has_every_row_once_well_mixed_and_in_a_new_order(store):
    batches = [batch[:, 0] for batch in store.batches(SITE, 32, epochs=2)]
    assert {len(batch) for batch in batches[:-1]} == {32}
    first, second = torch.cat(batches).split(1275)
    assert first.sort().values.tolist() == second.sort().values.tolist() == list(range(1275))
    assert (first == second).sum() < 20 and (first.diff() == 1).sum() < 20
    assert min(batch.std() for batch in batches) > 200
    assert not torch.equal(next(store.batches(SITE, 32, seed=1))[:, 0], batches[0])


@pytest.mark.parametrize("skip", [1, 15, 16, 70])
def test_skipping_batches_gives_the_rest_of_the_same_stream(store, skip):
    def stream(skip):
        keep = np.arange(50) % 3 > 0
        options = {"seed": 0, "epochs": None, "skip": skip}
        return shuffled_batches(torch.from_numpy, store.starts, keep, 20, **options)

    expected = torch.stack(list(itertools.islice(stream(0), skip, skip + 40)))
    assert torch.equal(torch.stack(list(itertools.islice(stream(skip), 40))), expected)
    assert (store.provenance(expected.flatten())["prompt"] % 3 > 0).all()


def test_rows_of_a_16_bit_model_take_half_the_room_and_lose_nothing(tmp_path):
    full, sizes = torch.randn(500, 64), []
    for name, rows in {"a": full, "b": full.bfloat16().float(), "c": full.half().float()}.items():
        assert torch.equal(write(tmp_path / name, [(0, rows)])[SITE], rows)
        sizes.append(sum(path.stat().st_size for path in (tmp_path / name).glob("rows/*/*")))
    assert max(sizes[1:]) < 0.6 * sizes[0]


def test_nan_rows_and_a_newer_format_are_refused(tmp_path):
    with pytest.raises(cm.CredmechError, match=f"Prompt 0 has NaN .* at {SITE}"):
        write(tmp_path / "a", [(0, torch.full((1, 2), torch.nan))])
    with pytest.raises(cm.CredmechError, match="store version 4"):
        write(tmp_path / "b", [(0, torch.ones(1, 2))], version=4)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_training_on_a_store_takes_far_less_memory_than_the_store(tmp_path):
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    rows = torch.randn(1000, 256)
    store = write(tmp_path, ((i, rows) for i in range(200)), shard_bytes=2**22)
    options = {"k": 2, "expansion": 1, "batch_size": 256, "steps": 40}
    cm.train_sae(rows, device="cpu", **options)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    cm.train_sae(store, device="cpu", **options)
    store.mean(SITE)
    assert peak() - before < 200 * rows.nbytes / 3
