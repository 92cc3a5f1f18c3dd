import io
import subprocess
import sys

import pytest
from report_samples import (
    COMMAND,
    ORIGINAL,
    PERPLEXITY,
    bare_result,
    changed,
    named_everywhere,
    search_result,
    with_bits,
)
from rich.console import Console

from automl.reporting.terminal import print_comparison, print_result


def printed(printer, content):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    printer(console, content)
    return console.file.getvalue()


def squeezed(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    "expected",
    [
        "Test accuracy 87.60% -> 86.34% (-1.26 pt)",
        "Test accuracy 87.60% 82.77% 84.41% 85.12% 86.34%",
        "Before fine-tuning - 77.54% 81.09% 82.31% 82.31%",
        "Reward (fidelity) - -0.2633 -0.1708 -0.1412 -0.1412",
        "steps differ by column",
        "Size 1.08 MB 594 kB",
        "Warning The smaller model is not faster",
        "fc1 32 4 6 8 25.0%",
        "layer2.1.conv1 (channels): it feeds a reshape",
        "pt2 1 3.80 ms 4.00 ms 0.95x",
        "Budget at most 20.3M FLOPs",
    ],
)
def test_eighty_columns_show(expected):
    assert expected in squeezed(printed(print_result, with_bits(search_result())))


def test_only_the_command_is_left_unwrapped():
    lines = printed(print_result, search_result()).splitlines()
    assert [line for line in lines if len(line) > 80] == [COMMAND]


def test_many_slots_stay_compact():
    few, many = (printed(print_result, search_result(count)) for count in (9, 150))
    assert many.count("\n") <= few.count("\n") + 8
    assert "most reduced of 150 slots" in many


def test_names_stay_text():
    name = "[/b]:cat:\x1b[2J"
    result = named_everywhere(name)
    for text in (printed(print_result, result), printed(print_comparison, [(name, result)])):
        assert r"[/b]:cat:\x1b[2J" in text
        assert text.count("[/b]") == text.count(":cat:")
        assert "\x1b" not in text


def test_a_lower_is_better_score_is_no_percentage():
    result = bare_result(
        "apply",
        metric=PERPLEXITY,
        original=changed(ORIGINAL, score=20.5),
        best=changed(ORIGINAL, score=22.0),
        budget={"score_drop": 2},
    )
    text = squeezed(printed(print_result, result))
    assert "Test perplexity (lower is better) 20.50 -> 22.00 (+1.5)" in text
    assert "perplexity within 2 of the original" in text


def test_an_ascii_terminal_can_take_the_report():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    print_result(Console(file=stream, width=80), search_result())
    assert b"86.34%" in stream.buffer.getvalue()


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"metric": PERPLEXITY}, "The metrics differ"),
        ({"original": changed(ORIGINAL, flops=90_000_000)}, "The original models differ"),
        ({"original": changed(ORIGINAL, score=0.9)}, "The originals' scores differ"),
    ],
)
def test_a_comparison_says_what_is_not_comparable(changes, warning):
    runs = [("runs/a", search_result()), ("runs/b", search_result(**changes))]
    text = squeezed(printed(print_comparison, runs))
    assert "runs/a 86.34% 20.3M 148k 594 kB 0.95-1.50x agent" in text
    assert "runs/b" in text
    assert warning in text if warning else "Warning" not in text


def test_the_terminal_report_imports_nothing_slow(pytestconfig):
    script = "import sys, automl.reporting.terminal; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], text=True, cwd=pytestconfig.rootpath
    )
    assert not {"matplotlib", "torch", "ray"} & set(loaded.split())
