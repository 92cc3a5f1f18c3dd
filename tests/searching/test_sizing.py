import math

import pytest

from automl.searching.sizing import largest_passing


def sized(excess, first, most=1.0, power=2, tries=4):
    tried = []

    def test(amount):
        tried.append(amount)
        return excess(amount)

    return largest_passing(test, first, most, power=power, tries=tries), tried


@pytest.mark.parametrize("first", [0.1, 0.9])
def test_the_expected_power_takes_one_step_to_just_under_the_limit(first):
    found, tried = sized(lambda amount: (amount / 0.3) ** 2, first)
    assert tried == [first, found]
    assert 0.29 < found <= 0.3


@pytest.mark.parametrize("power", [1, 3, 5])
@pytest.mark.parametrize("first", [0.2, 0.9])
def test_another_power_is_found_out(power, first):
    found, _ = sized(lambda amount: (amount / 0.5) ** power, first)
    assert 0.85 < found / 0.5 <= 1


@pytest.mark.parametrize("beyond", [1.5, math.inf])
def test_at_a_cliff_it_gives_the_largest_that_passed(beyond):
    found, tried = sized(lambda amount: 0.0 if amount <= 0.5 else beyond, 0.4, tries=9)
    assert found == max(each for each in tried if each <= 0.5) > 0.45


def test_it_never_tries_more_than_the_most():
    assert sized(lambda amount: 0.0, 0.4, most=0.7) == (0.7, [0.4, 0.7])
    assert sized(lambda amount: 0.0, 2.0, most=0.7) == (0.7, [0.7])


def test_if_nothing_passes_there_is_no_answer():
    found, tried = sized(lambda amount: 2.0, 0.4)
    assert (found, len(tried), tried) == (None, 4, sorted(tried, reverse=True))


def test_a_test_that_gives_up_leaves_what_has_passed():
    assert sized(lambda amount: 0.1 if amount == 0.2 else None, 0.2)[0] == 0.2
