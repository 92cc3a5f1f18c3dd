from automl.methods.culprits import culprits


def check(changes):
    if 5 in changes:
        return "alone"
    return "as a pair" if {2, 11} <= set(changes) else None


def test_a_change_is_blamed_if_it_fails_alone_or_with_an_earlier_one():
    assert list(culprits(check, range(13))) == [(5, "alone"), (11, "as a pair")]


def test_sound_changes_take_one_trial_and_no_changes_take_none():
    trials = []
    assert not [*culprits(trials.append, range(64)), *culprits(trials.append, [])]
    assert trials == [list(range(64))]
