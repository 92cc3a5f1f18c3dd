import re
from html.parser import HTMLParser

import matplotlib
import pytest
from report_samples import (
    PERPLEXITY,
    bare_result,
    changed,
    episodes,
    named_everywhere,
    search_result,
    with_bits,
)

from automl.reporting.cost_charts import cost_charts
from automl.reporting.html import render_report
from automl.reporting.reward_chart import reward_chart


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.attributes, self.pieces = source, [], [], []
        self.feed(source)
        self.text = " ".join("".join(self.pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        if self.lasttag != "style":
            self.pieces.append(data)


@pytest.fixture(scope="module")
def page():
    return Page(render_report(with_bits(search_result()), episodes()))


@pytest.mark.parametrize(
    "expected",
    [
        "87.60% → 86.34%",
        "FLOPs 49.9% 20.3M of 40.6M",
        "Speed-up 1.50x as onnx",
        "came from the agent",
        "Warning The smaller model is not faster",
        "Note Rewards came from",
        "Before fine-tuning - 77.54% 81.09% 82.31% 82.31%",
        "Fine-tuning steps - 100 100 100 2,000",
        "model/model.onnx 612 kB 86.33%",
        "onnx 1 1.20 ms 0.800 ms 1.50x",
        "layer2.1.conv1 (channels) it feeds a reshape",
        "Kept per slot: bits",
        "fc2 32 4 3 2",
        "Bars run from 0 to 25% of full",
        "episodes fell below the axis, down to -9.000. 2 episodes failed.",
        "Some loss. On 10,000 test samples, accuracy falls by 1.26 pt",
        "prior The policy suggested by",
        "10,000 test",
        "automl apply job.yaml policy.json --out applied",
    ],
)
def test_the_page_shows(page, expected):
    assert expected in page.text


def test_every_reference_points_into_the_page(page):
    ids = [value for name, value in page.attributes if name == "id"]
    targets = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    targets += re.findall(r"url\((.*?)\)", page.source)
    assert targets
    assert set(targets) <= {f"#{name}" for name in ids}
    assert len(ids) == len(set(ids))
    assert not re.search(r"https?:|@import|<script|<link", page.source)


def test_rendering_repeats_exactly_and_leaves_matplotlib_alone(page):
    settings = matplotlib.rcParams.copy()
    assert render_report(with_bits(search_result()), episodes()) == page.source
    assert dict.items(matplotlib.rcParams) == dict.items(settings)


def test_names_stay_text():
    name = r"""</title><marquee onstart="x">$\nosuch{$ {{ 7 * 7 }} a.b & 層"""
    page = Page(render_report(named_everywhere(name), episodes(10)))
    assert "marquee" not in page.tags
    assert "onstart" not in dict(page.attributes)
    assert page.text.count(name) == page.text.count("marquee") > 20


@pytest.mark.parametrize("command", ["apply", "train"])
def test_a_result_without_a_search_has_no_empty_sections(command):
    page = Page(render_report(bare_result(command), []))
    assert "not scored" in page.text
    assert "svg" not in page.tags
    assert not re.search("None|uniform|latency|Frozen|Exported|Kept", page.text)


def test_a_search_whose_episodes_all_failed_still_reports():
    failed = [changed(episode, reward=None, score=None) for episode in episodes(3)]
    page = Page(render_report(search_result(), failed))
    assert "Reward per episode" not in page.text
    assert "Finalists" in page.text


def test_no_chart_has_only_one_point():
    best = search_result().best
    result = search_result(uniform=best, prior=best, agent=best)
    assert "svg" not in Page(render_report(result, episodes(1))).tags


def test_a_reward_that_is_minus_the_divergence_is_labelled_so():
    def label(divergence):
        history = [changed(each, reward=-0.25, divergence=divergence) for each in episodes(3)]
        return reward_chart(search_result(), history).quantity

    assert "minus the divergence" in label(0.25)
    assert "minus the soft divergence" in label(0.5)


def test_cost_is_the_budgeted_measure_and_direction_is_stated():
    result = search_result(metric=PERPLEXITY, budget={"params": 150_000})
    history = [changed(episodes(1)[0], cost={"params": each}) for each in (100_000, 149_000)]
    screening, test = cost_charts(result, history)
    assert screening.quantity == "Screening perplexity (lower is better)"
    assert test.quantity == "Test perplexity (lower is better)"
    assert "Parameters, share of the original" in screening.svg
