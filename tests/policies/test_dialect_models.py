"""Other tools' policies, applied to models and written back."""

import json

import pytest
import torch
from building import noise, space_of
from torch import nn
from typer.testing import CliRunner

import automl
from automl.cli.main import make_app
from automl.methods.registry import make_space
from automl.policies.dialects.registry import dialect_files
from automl.policies.reading import read_given_policy
from automl.policies.resolving import job_for_policy, resolve_policy

QUIET = {"export": {"formats": []}, "progress": False}
AMC_HALF = [3, 24, 48, 96, 80, 192, 200, 328, 352, 368, 360, 328, 400, 736, 752]


class Mixed(nn.Module):
    """Defined in another order than it runs, with a sum, a concatenation and an idle head."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16 * 4, 3)
        self.idle = nn.Linear(16, 3)
        self.stem = nn.Conv2d(3, 32, 1)
        self.inner = nn.Conv2d(32, 20, 1)
        self.depthwise = nn.Conv2d(20, 20, 3, padding=1, groups=20)
        self.outer = nn.Conv2d(20, 32, 1)
        self.side = nn.Conv2d(32, 16, 1)
        self.grouped = nn.Conv2d(16, 16, 1, groups=2)
        self.last = nn.Conv2d(48, 16, 1)

    def forward(self, x):
        x = self.stem(x).relu()
        x = x + self.outer(self.depthwise(self.inner(x).relu()).relu())
        x = torch.cat([x, self.grouped(self.side(x).relu()).relu()], 1)
        return self.head(self.last(x).relu().flatten(1))


class Subject:
    def __init__(self, model, data):
        space, self.task, self.job = space_of(model, data)
        self.channels = space

    def read(self, text, dialect):
        given = read_given_policy(text, dialect)
        job = job_for_policy(self.job, given)
        space = self.channels if job.compress == ["channels"] else make_space(job, self.task)
        policy, notes = resolve_policy(given, space, self.task.model, job)
        files = dialect_files(job, space, self.task.model, policy)
        written = {name.removeprefix("dialects/"): text.decode() for name, text in files.items()}
        return {choice.slot: choice.value for choice in policy}, " ".join(notes), written


@pytest.fixture(scope="module")
def mixed():
    return Subject(Mixed(), noise(3, 2, 2, count=60))


@pytest.mark.slow
def test_amcs_mobilenet_has_exactly_its_widths():
    mobilenet = Subject(
        {"source": "zoo:mobilenet_v1", "random_weights": True}, noise(3, 32, 32, count=24)
    )
    values, notes, written = mobilenet.read(AMC_HALF, "amc")
    assert (list(values.values()), notes) == (AMC_HALF[1:], "")
    assert written["amc.txt"] == ",".join(map(str, AMC_HALF)) + "\n"


def test_pocketflow_rounds_to_even_forces_the_ends_and_keeps_the_widest(mixed):
    values, notes, _ = mixed.read("0.5,0.25,0.125,0.5,0.5,0.5", "pocketflow")
    assert values == {"stem": 32, "inner": 2, "side": 4, "grouped": 8, "last": 16}
    assert "stem had 0.5; last had 0.5" in notes
    assert "stem keeps 32 of 32, though inner asks for 8" in notes


def test_pocketflow_gpu_gives_shares_removed_and_forces_nothing(mixed):
    values, notes, written = mixed.read("0.5,0.75,0.75,0.5,0.25,0.5", "pocketflow-gpu")
    assert values == {"stem": 16, "inner": 5, "side": 6, "grouped": 4, "last": 16}
    assert "stem has 3, not 2" in notes
    assert written["pocketflow-gpu.txt"] == "0,0.5,0.75,0.5,0.25,0.5\n"
    assert written.keys() == {"pocketflow-gpu.txt", "README.txt"}
    assert "pocketflow: not written, as stem would read back as 32, not 16" in written["README.txt"]
    assert "channels.multiple=8" in written["README.txt"]
    assert "haq: not written, as it holds only bits or codebook" in written["README.txt"]


def test_amc_follows_the_order_of_definition_and_counts_flattened_inputs(mixed):
    values, notes, written = mixed.read("0.5,1,1,0.5,0.9,0.3,0.5,0.5", "amc")
    assert values == {"stem": 16, "inner": 16, "side": 4, "grouped": 4, "last": 8}
    assert "outer from 18 to 16; side from 10 to 16" in notes
    assert written["amc.txt"] == "32,16,3,16,16,16,8,24\n"
    assert mixed.read(written["amc.txt"], "amc")[:2] == (values, "")


def test_parts_of_a_concatenation_can_keep_different_shares(mixed):
    values, notes, written = mixed.read("0,0.75,0.5,0.75,0.5,0.5833", "pocketflow-gpu")
    assert (values, notes) == ({"stem": 8, "inner": 10, "side": 4, "grouped": 6, "last": 16}, "")
    assert written["pocketflow-gpu.txt"] == "0,0.75,0.5,0.75,0.5,0.5833\n"


def test_haq_pairs_are_uniform_bits_and_a_flat_list_codebooks(mixed):
    pairs = [[8, 7], [4, 4], [6, -1], [5, 2], [-1, 3], [2, 8], [3, 8], [4, 8], [7, 5]]
    values, notes, written = mixed.read(pairs, "haq")
    assert list(values.values()) == [6, 5, 32, 2, 3, 4, 7, 8, 32, 2, 3, 8, 8, 8, 5, 7]
    assert "idle; idle:input" in notes
    assert json.loads(written["haq.txt"]) == [pairs[0], [-1, -1], *pairs[2:]]
    flat = "[8, -1, 6, 5, -1, 2, 3, 4, 7]\n"
    values, notes, written = mixed.read(flat, "haq")
    assert (list(values.values()), notes) == ([6, 5, 32, 2, 3, 4, 7, 8], "")
    assert written["haq.txt"] == flat


def test_tf_pruning_sets_sparsities_by_name_and_reads_back(mixed):
    text = (
        "target_sparsity=0.5,weight_sparsity_map=[inner:0.6,outer/kernel:0.75,stem/weights:0],"
        "block_dims_map=[side:4x4]"
    )
    values, notes, written = mixed.read(text, "tf-pruning")
    assert list(values.values()) == [96, 256, 90, 160, 256, 64, 384, 96]
    assert "schedule was not run" in notes
    assert "^outer/weights$:0.75," in written["tf-pruning.txt"]
    assert mixed.read(written["tf-pruning.txt"], "tf-pruning") == (values, notes, written)


@pytest.mark.slow
def test_tf_pruning_trains_on_its_schedule(tiny_job, tmp_path):
    text = "target_sparsity=0.75,pruning_frequency=2,sparsity_function_end_step=6,block_width=2"
    options = {"dialect": "tf-pruning", "finetune": {"steps": 10}, "out": tmp_path, **QUIET}
    weight = automl.apply(tiny_job, text, **options).model.conv1.weight
    assert weight.count_nonzero() == weight.numel() // 4
    assert torch.equal(weight[0::2] == 0, weight[1::2] == 0)
    written = (tmp_path / "dialects/tf-pruning.txt").read_text()
    assert "sparsity_function_end_step=6," in written
    assert "training: gradual" in (tmp_path / "job.yaml").read_text()


def test_a_table_with_names_may_have_any_order(mixed, tmp_path):
    names = ["last", "GROUPED", "side", "outer", "depthwise", "inner", "stem", "idle", "head"]
    rows = "".join(f"{name},{2 + i % 7},{8 - i % 7}\n" for i, name in enumerate(names))
    (tmp_path / "bits.csv").write_text("layer,weight bits,activation bits\n" + rows)
    values = mixed.read(tmp_path / "bits.csv", "haq")[0]
    assert (values["grouped"], values["grouped:input"], values["stem:input"]) == (3, 7, 2)


def test_frozen_groups_stay_whole():
    class Summed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 16), nn.Linear(16, 3)

        def forward(self, x):
            hidden = self.first(x)
            return self.second(hidden) + hidden.cumsum(1)[:, :3]

    values, notes, _ = Subject(Summed(), noise(4, count=60)).read("4,8", "amc")
    assert values == {"first": 16}
    assert "frozen, which stay whole: first, as " in notes


@pytest.mark.parametrize(
    ("dialect", "text", "message"),
    [
        ("pocketflow", "1,0.5", "2 entries but the model needs 6.*stem to last.*pads a short list"),
        ("pocketflow-gpu", "0,0,0,0,0,0,0", "7 entries but the model needs 6"),
        ("amc", "64,16,3,40,20,32,16,48", "another model: it gives inner 40 inputs.*has 32"),
        ("haq", "[8, 8]", "2 entries but the model needs 9.*head to last"),
    ],
)
def test_a_list_for_another_model_is_refused(mixed, dialect, text, message):
    with pytest.raises(automl.InputError, match=message):
        mixed.read(text, dialect)


@pytest.mark.slow
def test_the_command_reads_a_dialect_and_the_run_holds_it(tiny_job, tmp_path):
    (tmp_path / "ratio.list").write_text("# from PocketFlow\n1\n1\n0.5\n1\n")
    arguments = ["apply", tiny_job, tmp_path / "ratio.list", "export.formats=[]", "--json"]
    arguments += ["--dialect", "pocketflow", "--out", tmp_path / "run"]
    outcome = CliRunner().invoke(make_app(), list(map(str, arguments)))
    assert json.loads(outcome.stdout)["best"]["values"] == [12, 8, 24]
    written = {path.stem: path.read_text() for path in (tmp_path / "run/dialects").iterdir()}
    assert (written["pocketflow"], written["amc"]) == ("1,1,0.5,1\n", "3,12,8,12,24\n")


@pytest.mark.slow
def test_haq_pairs_quantise_activations_whatever_the_job_says(tiny_job):
    pairs = [[8, -1], [4, 8], [3, 6], [5, 8], [8, 8]]
    result = automl.apply(tiny_job, pairs, dialect="haq", bits={"activations": 32}, **QUIET)
    assert result.summary["best"]["values"] == [8, 4, 3, 5, 8, 32, 8, 6, 8, 8]
    assert len(result.model.conv2.weight[0].unique()) <= 2**3
