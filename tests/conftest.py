import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tiny import TINY_NET_SOURCE, striped_images

import automl
from automl.workers.distributed.embedded import embedded_ray

# Nothing in the tests may look for cloud credentials off the machine, or report its use.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A test that uses one of these is slow, whichever happens to set it up.
SLOW_FIXTURES = {"shared_ray", "measured", "killed"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """In the commands that tests start too: the order of sums depends on the threads."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads or writes the user's cache of times and downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_ray():
    """One Ray for every test that asks for workers."""
    with embedded_ray(cpus=2, gpus=0):
        yield


@pytest.fixture(scope="session")
def tiny_job(tmp_path_factory):
    """A user's project: their own class, its trained weights, data, and a quick job."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "nets.py").write_text(TINY_NET_SOURCE)
    (x_train, y_train), (x_test, y_test) = striped_images(800, 0), striped_images(200, 1)
    np.savez(folder / "data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    job = {"model": {"source": "nets.py:TinyNet"}, "data": {"source": "data.npz"}}
    path = folder / "job.yaml"
    path.write_text(json.dumps(job))
    trained = automl.train(path, finetune={"steps": 120}, export={"formats": []}, progress=False)
    save_file(trained.model.state_dict(), folder / "weights.safetensors")
    job["model"]["weights"] = "weights.safetensors"
    job |= {
        "compress": ["channels"],
        "budget": {"flops": 0.4},
        "samples": {"calibration": 256, "screening": 64},
        "search": {"agent": "random", "episodes": 12, "lag": 4},
        "finetune": {"recovery": 0},
        "export": {"formats": ["pt2"]},
        "workers": {"count": 0},  # Ray takes longer to start than a whole search of this net.
    }
    path.write_text(json.dumps(job))
    return path


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)
