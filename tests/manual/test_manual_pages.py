"""The manual's links resolve, and its page of settings is the schema's."""

import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from automl.config.normalising import fields_of
from automl.config.schema import Job
from automl.config.sweep import SweepOptions
from docs import write_settings

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
# Names that look like settings.
FILE_OR_ARGUMENT = r"\.(onnx|pt2|gguf|json|yaml|py|data|args\..+|)$"
RESULT_KEYS = {"search.gain", "search.stopped_early"}


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_its_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(MANUAL) - {file for file, _ in links(ROOT / "README.md")} == set()


def test_the_pages_that_other_files_name_exist():
    files = [*(ROOT / "automl").rglob("*.py"), *(ROOT / "deploy").rglob("*.yaml")]
    texts = (file.read_text(encoding="utf-8") for file in files)
    named = {ROOT / name for text in texts for name in re.findall(r"docs/[\w/]+\.md", text)}
    assert named
    assert named <= set(MANUAL)


def keys_of(section, prefix=""):
    """As a job's reader finds them. A teacher has the keys of `model`."""
    for name, annotation in fields_of(section).items():
        if fields_of(annotation) and name != "teacher":
            yield from keys_of(annotation, f"{prefix}{name}.")
        elif name != "sweep":
            yield prefix + name


def test_every_setting_has_a_row_with_its_meaning():
    rows = list(write_settings.settings_of(Job))
    for name, section in write_settings.sections().items():
        rows += write_settings.settings_of(section, f"{name}.")
    assert set(keys_of(Job)) - {row.key for row in rows} == set()
    assert [row.key for row in rows if not (row.meaning and row.takes)] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_a_page_names_only_settings_that_exist(page):
    known = {*keys_of(Job), *(f"sweep.{key}" for key in SweepOptions.model_fields)}
    known |= {key.rpartition(".")[0] for key in known} | RESULT_KEYS
    sections = "|".join(write_settings.sections())
    named = re.findall(rf"`((?:{sections})\.[a-z_.]+)(?:`|: |=)", prose(page))
    assert [key for key in named if key not in known and not re.search(FILE_OR_ARGUMENT, key)] == []


def test_a_setting_without_a_docstring_does_not_take_its_neighbours():
    class Settings(BaseModel):
        """Of the class."""

        bare: int = 1
        explained: int = 2
        """Two
        lines."""

    assert write_settings.meanings(Settings) == {"explained": "Two lines."}


def test_the_page_of_settings_is_up_to_date():
    written = write_settings.PAGE.read_text(encoding="utf-8")
    assert written == write_settings.page(), "Run: python docs/write_settings.py"
