"""The docstrings and docs/reference/api.md cover every public name, argument and attribute."""

import dataclasses
import inspect
import re
from functools import cached_property
from pathlib import Path

import pytest

import automl

PAGE = (Path(__file__).parents[2] / "docs/reference/api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^#{2,} `?([^\n`]+)`?\n(.*?)(?=^#{2,} |\Z)", PAGE, re.M | re.S))
PUBLIC = {name: getattr(automl, name) for name in automl.__all__}
CLASSES = {
    name: each
    for name, each in PUBLIC.items()
    if inspect.isclass(each) and not issubclass(each, Exception)
}
MEMBERS = {
    f"{owner}.{name}": member
    for owner, kind in CLASSES.items()
    for name, member in inspect.getmembers(kind)
    if not name.startswith("_")
}
# Of the classes, users make only a Client.
CALLABLES = {
    name: each
    for name, each in (PUBLIC | MEMBERS).items()
    if inspect.isfunction(each) or each is automl.Client
}
PROPERTIES = {
    name: each for name, each in MEMBERS.items() if isinstance(each, property | cached_property)
}


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in listed if each.name != "self"]


def heading(name):
    return f"{name}{inspect.Signature(parameters(CALLABLES[name]))}" if name in CALLABLES else name


def rows(*headings):
    """The names in the first column of these sections' tables."""
    cells = [
        cell for each in headings for cell in re.findall(r"^\| (.*?) \|", SECTIONS[each], re.M)
    ]
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def entries(documented, title):
    """The names that a section of a docstring lists, such as its Args."""
    section = re.search(rf"^{title}:\n((?: .*\n?)+)", inspect.getdoc(documented), re.M)
    return re.findall(r"^    \**(\w+): \S", section[1], re.M) if section else []


def test_the_page_has_a_heading_with_the_signature_of_each_public_name_and_no_other():
    documented = set(re.findall(r"^#{3,} `(.*)`$", PAGE, re.M))
    assert documented == set(map(heading, PUBLIC | CALLABLES))


@pytest.mark.parametrize("name", CALLABLES)
def test_the_page_explains_each_argument(name):
    explained = rows("Shared arguments", heading(name), heading(name.partition(".")[0]))
    assert {each.name for each in parameters(CALLABLES[name])} <= explained


@pytest.mark.parametrize("name", ["Result", "SweepResult", "JobStatus"])
def test_the_page_explains_each_attribute(name):
    attributes = {each.partition(".")[2] for each in PROPERTIES if each.startswith(f"{name}.")}
    assert rows(name) == attributes | set(getattr(PUBLIC[name], "__dataclass_fields__", ()))


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_gives_the_arguments_the_result_and_the_errors(name):
    function = CALLABLES[name]
    assert entries(function, "Args") == [each.name for each in parameters(function)]
    assert inspect.isclass(function) or re.search(
        r"^(Returns|Yields):", inspect.getdoc(function), re.M
    )
    raised = set(entries(function, "Raises"))
    assert raised
    assert raised <= {*PUBLIC, "TimeoutError"}


def test_docstrings_describe_each_property_and_field():
    assert [name for name, each in PROPERTIES.items() if "Returns:" not in each.__doc__] == []
    fields = [each.name for each in dataclasses.fields(automl.JobStatus)]
    assert entries(automl.JobStatus, "Attributes") == fields
