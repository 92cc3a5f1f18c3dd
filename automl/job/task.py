"""The section that says how outputs are trained and scored."""

from automl.job.section import Section


class TaskSettings(Section):
    pass
