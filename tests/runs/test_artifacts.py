import pickle
import resource

import pytest
import torch
from safetensors.torch import save_file

from automl.runs.artifacts import Artifact
from automl.runs.storage.store import StorageError


def test_a_large_artifact_is_the_same_from_its_file_and_leaves_no_file_behind(
    tmp_path, monkeypatch
):
    content = bytes(range(256)) * 100
    small = Artifact.of(content)
    monkeypatch.setattr("automl.runs.artifacts._LARGE_BYTES", 1000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    large = Artifact.written_by(lambda path: path.write_bytes(content))
    assert (large, large.size) == (small, small.size)
    assert large.read() == large.read() == pickle.loads(pickle.dumps(large)).read() == content
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "write",
    [
        lambda path: save_file({"weight": torch.zeros(2**14)}, path),
        lambda path: path.write_bytes(bytes(2**16)),
    ],
)
def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch, write):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**12, limits[1]))
    try:
        with pytest.raises(StorageError, match=rf"{tmp_path}.*TMPDIR"):
            Artifact.written_by(write)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
