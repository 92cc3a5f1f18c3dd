"""What `model/` and the report say of their maker."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch

import automl
from automl.runs.model_card import ModelCard
from automl.runs.sharing import shared_card, shared_files, shared_text

TOKEN = "hf_MadeUpForThisTestOnlyAbcdefghijkl"
CODE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, act, token=None):
        super().__init__()
        self.a, self.act, self.b = nn.Linear(16, 32), getattr(nn, act)(), nn.Linear(32, 4)

    def forward(self, x):
        with torch.no_grad():
            x = x * 2  # unpublished_trick
        return self.b(self.act(self.a(x)))  # unpublished_trick
"""


def applied(tmp_path, formats, **args):
    (project := tmp_path / "alice smith" / "falcon").mkdir(parents=True)
    (project / "secretive.py").write_text(CODE)
    rows = np.random.default_rng(0).normal(size=(200, 16)).astype("float32")
    np.savez(project / "data.npz", x_train=rows)
    model = {"source": f"{project}/secretive.py:Net", "args": {"act": "GELU", **args}}
    job = {"compress": "channels", "budget": {"flops": 0.5}, "export": {"formats": formats}}
    out, data = project / "run", str(project / "data.npz")
    return automl.apply(model, "uniform", data=data, out=out, progress=False, **job), out


def content_of(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.slow
def test_no_shared_file_has_a_path_a_token_or_source_and_the_run_still_loads(tmp_path):
    result, run = applied(tmp_path, ["pt2", "onnx"], token=TOKEN)
    assert list(result.summary["exports"]) == ["pt2", "onnx"]
    for path in (run / "report.html", *(run / "model").iterdir()):
        for private in (TOKEN, "alice", "falcon", "unpublished_trick", str(tmp_path)):
            assert private.encode() not in content_of(path), path.name
    rows = torch.randn(3, 16)
    assert torch.equal(automl.load(run / "model", trust_code=True)(rows), result.model(rows))
    alone = shutil.copytree(run / "model", tmp_path / "model")
    with pytest.raises(automl.InputError, match=r"does not keep model\.args\.token"):
        automl.load(alone, trust_code=True)


def test_a_model_folder_away_from_its_run_loads_with_its_code_in_it(tmp_path):
    result, run = applied(tmp_path, [])
    alone, rows = shutil.copytree(run / "model", tmp_path / "model"), torch.randn(3, 16)
    with pytest.raises(automl.InputError, match=r"needs secretive\.py"):
        automl.load(alone, trust_code=True)
    shutil.copy(run.with_name("secretive.py"), alone)
    assert torch.equal(automl.load(alone, trust_code=True)(rows), result.model(rows))


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("failed at /home/alice/my work/net.py, line 3", "failed at net.py, line 3"),
        ("in '/Users/Alice Smith/a.npz' and ~/x/b.npz", "in 'a.npz' and b.npz"),
        (r"C:\Users\alice\net.py failed", "net.py failed"),
        ("Nothing is in /home/alice", "Nothing is in ~"),
        (f"401 for {TOKEN}", "401 for hf_..."),
        *(
            (each, each)
            for each in ("/people/person", "3/4 of model/hf/x", "</s>", "http://a/tmp/b")
        ),
    ],
)
def test_a_text_loses_its_paths_and_nothing_else(text, shared):
    assert shared_text(text) == shared


@pytest.mark.parametrize(
    ("source", "shared"),
    [
        ("/home/alice/nets.py:build", "nets.py:build"),
        ("s3://private/alice/nets.py?region=x:build", "nets.py:build"),
        ("/home/alice/bert", "bert"),
        *((each, each) for each in ("hf:org/name", "pack.nets:build", "<in memory>")),
    ],
)
def test_a_card_has_the_name_of_its_source_and_its_plain_arguments(source, shared):
    plain = {"act": "gelu", "max_tokens": 5, "weights": "MobileNet_V3_Large_Weights.IMAGENET1K_V2"}
    private = {"api_key": "abc", "licence": "A1b2" * 6, "vocab": ["/srv/a"], "url": "s3://b/c"}
    args = plain | private | {"overlay": {"file": "~/w.pt", "num_classes": 3}}
    card = shared_card(ModelCard(source=source, args=args, preprocessing={}))
    assert (card.source, card.args) == (shared, plain | {"overlay": {"num_classes": 3}})
    assert card.withheld == (*private, "overlay")


def test_a_librarys_config_loses_where_it_came_from():
    kept = {"eos_token": "</s>", "id2label": {"0": "/people/person"}, "text_config": {"n": 1}}
    given = kept | {"token": "abc", "vocab_file": "/home/alice/vocab.txt"}
    given["text_config"] = {"n": 1, "_name_or_path": "alice/private"}
    files = dict.fromkeys(["tokenizer_config.json", "tokenizer.json"], json.dumps(given).encode())
    shared = shared_files(files)
    assert json.loads(shared["tokenizer_config.json"]) == kept
    assert shared["tokenizer.json"] == files["tokenizer.json"]  # Its words may look like anything.
