import errno
import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from credmech.errors import CredmechError
from credmech.store import files


def test_a_write_that_fails_halfway_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    files.write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), files.atomic_path(path) as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_is_named_and_keeps_the_old_file(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "a.txt"
    files.write_text(path, "old")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(CredmechError, match="disk is full.*a.txt"):
        files.write_text(path, "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_writing_below_a_file_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CredmechError, match="Cannot write"):
        files.write_text(tmp_path / "file" / "a.txt", "x")


def test_json_takes_paths_and_numpy_values_but_not_objects(tmp_path):
    path = tmp_path / "new" / "a.json"
    files.write_json(path, {"p": Path("x"), "n": np.int64(3), "v": np.array([0.5]), "t": (1, "é")})
    assert files.read_json(path) == {"p": "x", "n": 3, "v": [0.5], "t": [1, "é"]}
    with pytest.raises(CredmechError, match="object cannot be saved"):
        files.write_json(path, object())


def test_views_of_one_tensor_are_saved(tmp_path):
    whole = torch.arange(12.0).reshape(3, 4)
    tensors = {"whole": whole, "turned": whole.T, "half": whole[0].bfloat16()}
    path = tmp_path / "a.safetensors"
    files.write_tensors(path, tensors)
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)


def test_digests_follow_the_content(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    assert files.file_digest(tmp_path / "a") == hashlib.sha256(b"abc").hexdigest()
    assert files.json_digest({"a": 1, "b": 2}) == files.json_digest({"b": 2, "a": 1})
    assert files.json_digest({"a": 1}) != files.json_digest({"a": "1"})
