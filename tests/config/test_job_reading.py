"""Job files and overrides as people write them, and the messages for their mistakes."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from automl.config.inputs import IN_MEMORY
from automl.config.paths import local_paths, with_paths
from automl.config.reading import dump_job, job_from_mapping, read_job
from automl.errors import InputError

MINIMAL = "model: {source: 'zoo:demo'}\ndata: {source: café}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return read_job(tmp_path / "job.yaml", overrides)

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_encodings_and_line_endings(read, tmp_path, encoding, newline):
    job = read(MINIMAL.replace("\n", newline), encoding=encoding)
    assert job.data.source == str(tmp_path / "café")


def test_a_job_copied_with_its_code_fence(read):
    assert read(f"```yaml\n{MINIMAL}```\n") == read(MINIMAL)


def test_values_as_people_write_them(read):
    job = read(
        MINIMAL
        + "name: 2024-01-01\ncompress: Channels\nworkers:\nsearch: {agent: RANDOM, prior: no}\n"
        "finetune: {lr: 1e-3, distill: Auto}\nchannels: {pins: {1.10: 1, 1.1: 0.5, 3: 1}}\n"
        "export:\n  formats: ONNX, pt2\n"
    )
    assert (job.name, job.compress, job.workers.count) == ("2024-01-01", ["channels"], "auto")
    assert (job.search.agent, job.search.prior) == ("random", False)
    assert (job.finetune.lr, job.finetune.distill) == (0.001, "auto")
    assert job.channels.pins == {"1.10": 1, "1.1": 0.5, "3": 1}
    assert job.export.formats == ["onnx", "pt2"]


def test_an_override_leaves_the_other_end_of_an_alias_alone(read):
    text = MINIMAL + "channels:\n  bounds:\n    a: &low {min: 0.2, max: 1}\n    b: *low\n"
    job = read(text + "    c: {<<: *low, max: 0.9}\n", "channels.bounds.a.min=0.4")
    bounds = {name: (each.min, each.max) for name, each in job.channels.bounds.items()}
    assert bounds == {"a": (0.4, 1), "b": (0.2, 1), "c": (0.2, 0.9)}


def test_overrides(read):
    job = read(
        MINIMAL,
        "channels.pins.layer1.0.conv1=1",
        "channels.bounds.layer2.0.min=0.25",
        "channels.bounds.head.max={max: 0.5}",
        "model.args.block.depth=3",
        "data.mean=0.5",
        "data.classes=[007, b]",
        "name=a: b #1",
    )
    assert job.channels.pins == {"layer1.0.conv1": 1}
    assert (job.channels.bounds["layer2.0"].min, job.channels.bounds["head.max"].max) == (0.25, 0.5)
    assert job.model.args == {"block": {"depth": 3}}
    assert (job.data.mean, job.data.classes, job.name) == ([0.5], ["007", "b"], "a: b #1")


BOMB = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{new}: &{new} [{', '.join(['*' + old] * 9)}]\n"
    for old, new in zip("abcdefg", "bcdefgh", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("serch: {}", "Did you mean search?"),
        ("search: {episods: 3}", "Did you mean search.episodes?"),
        ("finetune: {episodes: 3}", "Did you mean search.episodes?"),
        ("flops: 0.5", "Did you mean budget.flops?"),
        ("budget.flops: 0.5", "indent each key"),
        ("name: a\nname: b", "line 4: name is already set on line 3"),
        ("search: {episodes: true}", "search.episodes must be a number or auto, not true"),
        ("budget: {flops: true}", "budget.flops must be a number"),
        ("workers: {count: many}", "workers.count must be a whole number or 'auto', not 'many'."),
        ("search: {agent: dpdg}", "Did you mean ddpg?"),
        ("search: {episodes: }", "not empty"),
        ("finetune:\n  momentum: 0,9", "decimal point"),
        ("finetune: {lr: .nan}", "finetune.lr must be"),
        ("budget: 0.5", "budget: {flops: ...}"),
        ("budget: {flops: 50}", "budget.flops: 50"),
        ("channels: {pins: {a.b: 2}}", "channels.pins.a.b must be less than or equal to 1"),
        ("compress: []", "compress: list should have at least 1 item"),
        ("format: 4\nfuture: 1", "Upgrade"),
        ("search:\n\tseed: 1", "not tabs"),
        ("name: !!python/name:os.getcwd", "tag"),
        ("---\nname: b", "second document"),
        ("name: " + "[" * 5000, "nested more than 32"),
        ("name: &a [*a]", "aliases expand"),
        (BOMB, "aliases expand"),
        ("name: [" + "1," * 200_000 + "]", "more than 100,000 words"),
        ("name: [&a x" + ", *a" * 1001 + "]", "more than 1,000 aliases"),
        ("#" * 2**20, "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(InputError) as caught:
        read(MINIMAL + text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [("seed", "key.path=value"), ("seed=1", "search.seed"), ("search.seed.x=1", "no keys under")],
)
def test_bad_overrides_are_named(read, override, message):
    with pytest.raises(InputError, match=message):
        read(MINIMAL, override)


def test_missing_parts_are_named(read, tmp_path):
    with pytest.raises(InputError, match=r"model is missing. Add it, with model\.source"):
        read("data: {source: data.npz}")
    with pytest.raises(InputError, match="not a job"):
        read("")
    with pytest.raises(InputError, match=r"Did you mean job\.yaml"):
        read_job(tmp_path / "job.yml")


def test_paths_start_at_the_file_and_overrides_at_the_working_folder(read, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    job = read("model: {source: 'my nets/a.py:net'}\ndata: {source: ~/d}", "model.weights=w.pt")
    assert local_paths(job) == {
        "model.source": tmp_path / "my nets/a.py",
        "model.weights": tmp_path / "cwd/w.pt",
        "data.source": tmp_path / "home/d",
    }
    assert with_paths(job, {"model.source": "code/a.py"}).model.source == "code/a.py:net"


@pytest.mark.parametrize("source", ["s3://b/k", "timm:resnet50.a1", "a.b:net", IN_MEMORY])
def test_other_sources_are_left_alone(source):
    job = job_from_mapping({"model": {"source": source}, "data": {"source": source}}, Path("/base"))
    assert (job.model.source, job.data.source, local_paths(job)) == (source, source, {})


def test_dumped_jobs_read_back_equal(read, tmp_path):
    generator = random.Random(0)
    pieces = ["1", ".", "0", "e3", "true", "null", " ", ": ", "#", "é", "'", '"', "\n", "~", "<<"]
    for _ in range(25):
        name, key = ("".join(generator.choices(pieces, k=generator.randint(1, 3))) for _ in "ab")
        mapping = {
            "name": name,
            "model": {"source": "a.py:net", "args": {key: [name, 1e-9, {3: None}, (1, 2)]}},
            "data": {"source": "d", "size": [8, 9]},
            "channels": {"pins": {key: generator.random()}},
        }
        job = job_from_mapping(mapping, tmp_path)
        assert read(dump_job(job)) == job


def test_damaged_jobs_are_read_or_refused(read):
    generator = random.Random(1)
    clean = (
        MINIMAL + "search: {seed: 1}\nchannels:\n  bounds: {a: {min: 0.5}}\ncompress: [channels]"
    )
    refused = 0
    for _ in range(200):
        at = generator.randrange(len(clean))
        try:
            read(clean[:at] + generator.choice("[]{}:,&*!|>?-%@\t\n'\"\x07 0") + clean[at + 1 :])
        except InputError:
            refused += 1
    assert 100 < refused < 200


def test_reading_does_not_import_torch():
    code = "import sys, automl.config.reading, automl.policies.ratio_list;"
    code += "print('torch' in sys.modules)"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"False"
