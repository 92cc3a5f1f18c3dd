"""The errors that users see, each with the command's exit status."""


class AutomlError(Exception):
    """The job failed. The message names the cause and, where there is one, the fix."""

    exit_status = 1


class InputError(AutomlError, ValueError):
    """A job, file or argument cannot be used as given."""

    exit_status = 2


class BudgetError(AutomlError):
    """No policy within the bounds meets the budget."""

    exit_status = 3
