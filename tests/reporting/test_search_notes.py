"""What a report says of the choice among a search's finalists."""

import pytest
from report_samples import changed, search_result

from automl.reporting.notes import search_notes
from automl.runs.result import Gain


def notes(best_from="agent", **changes):
    result = search_result(best_from=best_from)
    return " ".join(search_notes(changed(result, search=changed(result.search, **changes))))


@pytest.mark.parametrize(
    ("share", "said", "is_clear"),
    [
        (0.08, "8.0% +/- 1.0% less", True),
        (-0.08, "8.0% +/- 1.0% more", True),
        (0.01, "less", False),
    ],
)
def test_the_gain_is_given_with_its_error(share, said, is_clear):
    text = notes(gain=Gain(share=share, error=0.01, samples=1024, unused=True))
    assert f"{said} divergence" in text
    assert ("may be chance" not in text) == is_clear


def test_an_agent_is_said_to_have_lost_only_if_it_searched_and_lost():
    cases = notes("prior"), notes("agent"), notes("prior", episodes=0)
    assert ["did not clearly beat the prior" in each for each in cases] == [True, False, False]
