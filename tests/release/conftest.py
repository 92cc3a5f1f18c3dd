import pytest
from stored_runs import RELEASES, unpack


@pytest.fixture(params=RELEASES, ids=lambda each: each.name)
def root(request, tmp_path):
    """A copy of all that a release wrote."""
    return unpack(tmp_path / "stored", request.param)
