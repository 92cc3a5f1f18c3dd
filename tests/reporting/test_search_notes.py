"""What a report says of the choice among a search's finalists."""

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


@pytest.mark.parametrize(("reward", "is_noted"), [(-0.1, True), (-0.2, False)])
def test_a_better_score_that_is_not_delivered_is_explained(reward, is_noted):
    result = search_result()
    search, uniform = (
        changed(result.search, reward="accuracy"),
        changed(result.uniform, reward=reward),
    )
    notes = " ".join(search_notes(changed(result, search=search, uniform=uniform)))
    assert ("The uniform policy has a better score" in notes) == is_noted
