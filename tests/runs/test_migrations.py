from pathlib import Path

import pytest

from automl.config.reading import dump_job, job_from_mapping, read_job
from automl.errors import InputError
from automl.runs.migrations import FORMAT, forget_old_work, upgraded_metric
from automl.runs.result import MetricInfo
from automl.runs.state import Identity
from automl.runs.storage.store import Journal, MemoryStore
from automl.task.registry import TASKS

FIRST_RUN = Path(__file__).parents[1] / "release" / "format1" / "finished" / "mix"
LEAST = {"model": {"source": "zoo:demo"}, "data": {"source": "lines.txt"}}


def job_of(**sections):
    return job_from_mapping(LEAST | sections, Path("/"))


def test_a_job_of_the_first_release_has_nothing_that_came_later_turned_on():
    job = read_job(FIRST_RUN / "job.yaml")
    assert (job.model.dtype, job.model.keep, job.task.pooling) == ("float32", [], "none")
    assert not any([job.model.fold, job.model.inherit, job.bits.matrices, job.bits.reduce_range])
    assert job.search.agent_settings == {"noise": 0.4}


def test_a_text_file_of_the_first_release_keeps_a_sample_on_each_line(tmp_path):
    text = (FIRST_RUN / "job.yaml").read_text().replace("data.npz", "lines.txt")
    (tmp_path / "job.yaml").write_text(text)
    assert read_job(tmp_path / "job.yaml").data.pack is False


def test_a_job_is_migrated_once_and_before_its_overrides(tmp_path):
    job = read_job(FIRST_RUN / "job.yaml", ["model.fold=true", "search.random.noise=null"])
    assert (job.format, job.model.fold, job.search.agent_settings) == (FORMAT, True, {})
    (tmp_path / "job.yaml").write_text(dump_job(job))
    assert read_job(tmp_path / "job.yaml") == job


def test_the_settings_that_a_run_started_with_take_the_same_steps():
    settings = Identity.parse((FIRST_RUN / "work" / "identity.json").read_bytes(), "it").settings
    assert (settings["format"], settings["model.dtype"]) == (FORMAT, "float32")
    assert settings["search.random.noise"] == 0.4


@pytest.mark.parametrize("version", [1, 2])
def test_a_short_job_with_an_old_format_means_what_it_did_in_the_last_release(version):
    job = job_of(format=version, search={"agent": "random", "ddpg": {"noise": 0.3}})
    assert (job.compress, job.model.fold, job.data.pack) == (["channels"], True, None)
    assert job.search.agent_settings == {"noise": 0.3}


@pytest.mark.parametrize("repair", ["quick", "light"])
def test_an_old_job_loses_the_removed_settings_and_gains_no_training(repair):
    old = {"search": {"shortlist": 3, "finalists": 2}, "repair": {"screening": repair}}
    job = job_of(format=2, search=old["search"], repair=old["repair"] | {"final": repair})
    assert (job.repair.final, job.effort, job.workers.threads) == ("sequential", "standard", 1)
    assert job.finetune.steps == job.search.candidate_steps == 0
    for section, settings in old.items():
        with pytest.raises(InputError, match=next(iter(settings))):
            job_of(**{section: settings})


def test_a_stopped_search_of_an_old_format_keeps_its_episodes_only_to_be_read():
    store = MemoryStore()
    for name in ("episodes.jsonl", "work/ledger.jsonl", "work/files/old", "notes.txt"):
        store.write(name, b"{}\n")
    for _ in range(2):  # It may be stopped again before its identity is written.
        forget_old_work(store)
    assert Journal(store, "episodes").read() == Journal(store, "work/ledger").read() == []
    assert not store.names("work/files")
    assert store.read("earlier-episodes.jsonl") == store.read("notes.txt") == b"{}\n"


def test_a_job_without_a_format_is_todays():
    job = job_of(search={"agent": "random", "ddpg": {"noise": 0.3}})
    assert (job.compress, job.search.agent_settings) == (["auto"], {})
    assert dump_job(job).startswith(f"format: {FORMAT}\n")


def test_a_mistake_in_an_old_job_is_reported_under_its_key():
    with pytest.raises(InputError, match=r"search\.random"):
        job_of(format=1, search={"agent": "random", "random": 3, "ddpg": {"noise": 0.3}})


@pytest.mark.parametrize("name", ["top1", "agreement", "psnr", "neighbours kept", "perplexity"])
def test_a_score_that_was_stored_by_its_name_is_judged_as_todays(name):
    [metric] = (each for task in TASKS for each in task.scores if each.name == name)
    assert MetricInfo(**upgraded_metric(metric.brief())) == metric
