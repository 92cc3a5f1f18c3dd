"""What a submitted job takes with it."""

from automl.job.section import Section


class ClusterSettings(Section):
    pass
