import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from building import noise, space_of

import automl
from automl.config.schema import SearchSettings
from automl.envs.budget import positions_of
from automl.methods.budgeted import BudgetedSpace
from automl.runs.episodes import SavedAgent, SavedStep
from automl.searching.transfer import SearchStart, carried_over, learnt_steps, with_usable_networks
from automl.zoo.resnet import ResNet, projection_shortcut

QUIET = {"export": {"formats": []}, "progress": False}
COLD = {"prior": False}


@pytest.fixture(scope="module")
def run(tiny_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "my run"
    automl.search(tiny_job, out=folder, search=COLD | {"agent": "cem", "episodes": 16}, **QUIET)
    return folder


def set_actions(file, actions):
    saved = SavedAgent.read(Path(file), "it")
    pairs = zip(saved.steps, actions, strict=True)
    steps = tuple(step.model_copy(update={"action": action}) for step, action in pairs)
    Path(file).write_bytes(saved.model_copy(update={"steps": steps}).dump())


@pytest.mark.slow
def test_another_agent_starts_where_the_saved_one_ended(run, tiny_job, tmp_path):
    saved = SavedAgent.read(run / "agent.safetensors", "it")
    assert (saved.agent, saved.episodes) == ("cem", 16)
    assert [each.name for each in run.glob("agent.*")] == ["agent.safetensors"]
    # Widths of 12, 4 and 21, which fill the budget in a corner that no search would favour.
    set_actions(shutil.copy(run / "agent.safetensors", tmp_path), (1, 0.25, 0.875))
    search = COLD | {"episodes": 6, "start_from": str(tmp_path)}
    automl.search(tiny_job, out=tmp_path / "run", search=search, **QUIET)
    lines = (tmp_path / "run" / "episodes.jsonl").read_text().splitlines()
    widths = np.array([json.loads(line)["values"] for line in lines])
    assert widths.mean(0) == pytest.approx([12, 4, 21], rel=0.25)


@pytest.mark.slow
def test_a_resume_notices_another_saved_agent(run, tiny_job, tmp_path):
    file = shutil.copy(run / "agent.safetensors", tmp_path / "start.safetensors")
    search = COLD | {"episodes": 2, "start_from": str(file)}
    automl.search(tiny_job, out=tmp_path / "run", search=search, **QUIET)
    (tmp_path / "run" / "result.json").unlink()
    set_actions(file, (0.1, 0.2, 0.3))
    with pytest.raises(automl.InputError, match=r"search\.start_from has changed"):
        automl.resume(tmp_path / "run", progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "sections", "message"),
    [
        ("model", {}, "there is no .*agent.safetensors"),
        ("policy.json", {}, "not as expected at agent"),
        ("report.html", {}, "not valid JSON"),
        ("", {"compress": ["channels", "bits"]}, "searched channels, and knows nothing of bits"),
    ],
)
def test_what_is_no_fitting_agent_is_refused(run, tiny_job, tmp_path, file, sections, message):
    search = {"start_from": str(run / file)}
    with pytest.raises(automl.InputError, match=message):
        automl.search(tiny_job, out=tmp_path / "run", search=search, **sections, **QUIET)
    assert not (tmp_path / "run").exists()


def test_slots_of_a_deeper_model_take_after_their_like_and_fill_the_budget():
    def start_of(blocks, share):
        model = ResNet((blocks,) * 3, projection_shortcut, 4).eval()
        space, _, _ = space_of(model, noise(3, 8, 8, count=40))
        budgeted = BudgetedSpace(space, {"flops": share * space.original["flops"]})
        return SearchStart(budgeted, budgeted.uniform())

    def wanted(name):
        is_inner = name.startswith("layer") and name.endswith("conv1")
        return {"1": 0.25, "2": 0.5, "3": 0.75}[name[5]] if is_inner else 1.0

    shallow, deep = start_of(2, 0.5), start_of(3, 0.3)
    unscaled = [0.0] * len(shallow.prior)
    steps = learnt_steps(shallow, [wanted(slot.name) for slot in shallow.space.slots], unscaled)
    saved = SavedAgent.parse(
        SavedAgent(agent="ddpg", episodes=1, steps=steps).model_dump_json(), "it"
    )
    levels = carried_over(saved, deep, corrects_prior=False)
    kept = np.array(positions_of(deep.space, levels))
    before = np.array([wanted(slot.name) for slot in deep.space.slots])
    assert 0.99 < deep.space.budget_fraction(levels) <= 1
    means = np.array([kept[before == share].mean() / share for share in (0.5, 0.75, 1.0)])
    assert (np.diff(means) > 0).all()
    assert means[-1] > 0.9

    unmoved = learnt_steps(shallow, positions_of(shallow.space, shallow.prior), unscaled)
    corrected = carried_over(saved.model_copy(update={"steps": unmoved}), deep, corrects_prior=True)
    assert positions_of(deep.space, corrected) == pytest.approx(
        positions_of(deep.space, deep.prior), abs=0.07
    )


def test_networks_are_read_back_and_used_only_by_their_own_kind_of_agent(tmp_path):
    step = SavedStep(method="channels", slot="conv", traits={}, action=0.5, prior=0.5)
    networks = {"actor.0.weight": np.ones((8, 3), np.float32)}
    saved = SavedAgent(
        agent="ddpg", episodes=1, steps=(step,), prior=True, preset="dyna", networks=networks
    )
    (file := tmp_path / "agent.safetensors").write_bytes(saved.dump())
    read = SavedAgent.read(file, "it")
    assert with_usable_networks(read, SearchSettings()).fingerprint() == saved.fingerprint()
    for other in ({"agent": "cem"}, {"ddpg": {"preset": "amc"}}):
        assert with_usable_networks(read, SearchSettings(**other)).networks == {}
    with pytest.raises(automl.InputError, match="have 8 hidden units"):
        with_usable_networks(read, SearchSettings(ddpg={"hidden": 16}))

    broken = saved.model_copy(update={"networks": {"actor.0.weight": np.full(1, np.nan)}})
    for content, message in (
        (saved.dump()[:-4], "cannot be read"),
        (safetensors.numpy.save(networks), "holds no agent"),
        (broken.dump(), "not finite"),
    ):
        file.write_bytes(content)
        with pytest.raises(automl.InputError, match=message):
            SavedAgent.read(file, "it")
