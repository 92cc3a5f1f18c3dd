"""The memory budget follows the machine and its container."""

import pytest

import automl
from automl import memory


@pytest.mark.parametrize(
    ("own", "files", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096"}, [4096]),
        ("0::/", {"memory.max": "2048"}, [2048]),
        ("5:cpu:/x\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": "1024"}, [1024]),
        (None, {}, []),
    ],
)
def test_limits_are_read_from_every_group_around_the_process(tmp_path, own, files, limits):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(memory.cgroup_limits(tmp_path)) == limits


def test_caches_shrink_with_a_containers_limit(monkeypatch):
    monkeypatch.setattr(memory, "cgroup_limits", lambda _: [768 * 2**20])
    monkeypatch.setattr(memory, "memory_budget", memory.memory_budget.__wrapped__)
    assert memory.memory_budget() == 96 * 2**20
    assert memory.cache_bytes("references") == 32 * 2**20


@pytest.mark.slow
def test_a_search_gives_the_same_bytes_with_no_room_for_any_cache(tiny_job, tmp_path, monkeypatch):
    def weights(out):
        settings = {"search": {"episodes": 3, "agent": "random"}, "finetune": {"steps": 2}}
        settings |= {"compress": ["channels", "rank", "bits"], "export": {"formats": []}}
        automl.search(tiny_job, out=out, progress=False, **settings)
        return (out / "model" / "weights.safetensors").read_bytes()

    usual = weights(tmp_path / "usual")
    monkeypatch.setattr(memory, "memory_budget", lambda: 0)
    assert weights(tmp_path / "none") == usual
