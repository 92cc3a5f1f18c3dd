"""The functions, commands and keys of the latest release are still there."""

from importlib import import_module

import public_surface
import pytest
from stored_runs import IN_PROCESS, RELEASES, job, read_json, unpack

import automl

RELEASED = read_json(RELEASES[-1] / "surface.json")
GONE = (
    "effort.finalists",
    "effort.screening_repair",
    "search.screening_rewards.uniform",
    "uniform.",
)
"""Keys whose mechanisms have gone since, and the changelog says so."""


@pytest.fixture
def root(tmp_path):
    return unpack(tmp_path / "stored", RELEASES[-1])


def assert_takes_the_same_calls(now, released):
    names = {each["name"] for each in released}
    assert [each for each in now if each["name"] in names] == released
    positional = [each for each in released if each["kind"].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    added = [each for each in now if each["name"] not in names]
    assert all(each["default"] is not None or each["kind"].startswith("VAR") for each in added)


def missing(now, released):
    kept = {name: {k for k in keys if not k.startswith(GONE)} for name, keys in released.items()}
    return {name: lost for name, keys in kept.items() if (lost := keys - set(now[name]))}


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_is_used_as_before(name):
    assert name in automl.__all__
    now, released = public_surface.describe_name(name), RELEASED["names"][name]
    if "parameters" in released:
        assert_takes_the_same_calls(now["parameters"], released["parameters"])
    elif "exit_status" in released:
        assert now["exit_status"] == released["exit_status"]
        assert set(now["bases"]) >= set(released["bases"])
    else:
        assert now["members"].keys() >= released["members"].keys()
        for member, parameters in released["members"].items():
            assert (now["members"][member] is None) == (parameters is None), member
            assert_takes_the_same_calls(now["members"][member] or [], parameters or [])


def test_installed_scripts_find_their_entry_point():
    assert callable(import_module("automl.cli.main").main)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_takes_the_same_words(name):
    now, released = public_surface.commands()[name], RELEASED["commands"][name]
    count = len(released["arguments"])
    assert now["arguments"][:count] == released["arguments"]
    assert {flag: now["options"].get(flag) for flag in released["options"]} == released["options"]
    added = [facts for flag, facts in now["options"].items() if flag not in released["options"]]
    assert not any(each["required"] for each in [*now["arguments"][count:], *added])


@pytest.mark.parametrize("section", ["channels", "bits", "codebook"])
def test_bounds_which_no_default_shows_are_accepted(root, section):
    bounds = {"min": 0.5, "max": 0.75} if section == "channels" else {"min": 3, "max": 5}
    facts = automl.inspect(
        job(root, section), compress=section, **{section: {"bounds": {"conv": bounds}}}
    )
    slot = next(each for each in facts["slots"] if each["name"] == "conv")
    assert (slot["min"], slot["max"]) == ((6, 9) if section == "channels" else (3, 5))


def test_commands_print_every_key(root):
    assert missing(public_surface.printed_keys(root), RELEASED["printed"]) == {}


@pytest.mark.slow
def test_a_new_search_writes_every_key(root):
    automl.search(job(root, "mix"), out=root / "new", overrides=IN_PROCESS, progress=False)
    assert missing(public_surface.written_keys(root / "new"), RELEASED["written"]) == {}
