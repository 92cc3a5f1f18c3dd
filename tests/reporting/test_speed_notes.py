import pytest
from report_samples import search_result

from automl.reporting.notes import odd_width_notes
from automl.runs.result import Latency


@pytest.mark.parametrize(("best_ms", "is_noted"), [(0.88, True), (0.7, False), (1.1, False)])
def test_a_gain_far_below_that_in_flops_is_explained(best_ms, is_noted):
    timed = Latency(format="onnx", batch_size=1, original_ms=1, best_ms=best_ms)
    notes = " ".join(odd_width_notes(search_result(latency=(timed,))))
    assert (
        ("With 50% of the FLOPs, the onnx file still takes 88%" in notes) == bool(notes) == is_noted
    )
