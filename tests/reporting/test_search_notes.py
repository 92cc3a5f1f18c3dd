"""What a report says of a search that its agent did not win."""

import pytest
from report_samples import changed, search_result

from automl.commands.search_notes import search_notes
from automl.runs.result import Gain


@pytest.mark.parametrize(
    ("share", "start"),
    [(0.08, "But by the score"), (-0.08, "The agent did not beat the prior")],
)
def test_a_gain_that_is_not_delivered_is_explained(share, start):
    result = search_result(best_from="prior")
    gain = Gain(share=share, error=0.01, samples=1024, unused=True)
    search = changed(result.search, reward="accuracy", gain=gain)
    assert list(search_notes(changed(result, search=search)))[1].startswith(start)
