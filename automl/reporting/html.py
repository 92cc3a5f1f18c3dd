"""report.html: one file that needs no network and no JavaScript."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import jinja2

from automl.reporting import formatting, verdict
from automl.reporting.cost_charts import cost_charts, front_chart
from automl.reporting.drawing import COLOURS
from automl.reporting.goal import baseline_table, changes_table, goal_verdict
from automl.reporting.headline import highlights, origin_sentence, score_highlight
from automl.reporting.models import side_by_side
from automl.reporting.reward_chart import reward_chart
from automl.reporting.tables import (
    files_table,
    front_table,
    frozen_by_reason,
    generation_table,
    run_facts,
    slot_tables,
    text_kinds_table,
    timings_table,
)
from automl.reporting.terms import terms_in
from automl.runs.episodes import Episode
from automl.runs.folder import apply_command
from automl.runs.policy import POLICY_FILE
from automl.runs.result import FRONT_FOLDER, JOB_FILE, RunResult
from automl.runs.sharing import shared_text


def render_page(package: str, template: str, **values: Any) -> str:
    """Renders a template of a package. It may use this package's macros and style sheet.

    Pages are passed on, so every text loses its paths.
    """
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(package), jinja2.PackageLoader("automl.reporting")]
        ),
        autoescape=True,
        finalize=lambda value: shared_text(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(fmt=formatting, colours=COLOURS)
    return environment.get_template(template).render(values)


def _from_its_folder(result: RunResult) -> RunResult:
    """The result with commands to run in the run's folder, which do not say where that is."""
    files = {"apply_command": POLICY_FILE, "front_command": f"{FRONT_FOLDER}/NAME.txt"}
    commands = {
        key: apply_command(JOB_FILE, file)
        for key, file in files.items()
        if (getattr(result, key) or "").startswith("automl apply")
    }
    return result.model_copy(update=commands)


def render_report(result: RunResult, episodes: Sequence[Episode]) -> str:
    """The text of a run's report.html, to be written as UTF-8. Equal inputs give equal text."""
    has_curve = sum(each.reward is not None for each in episodes) > 1
    charts = (reward_chart(result, episodes) if has_curve else None, *cost_charts(result, episodes))
    render = partial(
        render_page,
        "automl.reporting",
        "report.html.jinja",
        result=_from_its_folder(result),
        goal=goal_verdict(result),
        baseline=baseline_table(result),
        changes=changes_table(result),
        origin=origin_sentence(result),
        highlights=highlights(result),
        score=score_highlight(result),
        verdict=verdict,
        side_by_side=side_by_side(result),
        charts=[chart for chart in charts if chart is not None],
        front_chart=front_chart(result, episodes),
        front_table=front_table(result),
        slot_tables=slot_tables(result),
        frozen=frozen_by_reason(result),
        files=files_table(result),
        timings=timings_table(result),
        generating=generation_table(result),
        text_kinds=text_kinds_table(result),
        facts=run_facts(result),
    )
    quoted = r'<(style|pre|blockquote).*?</\1>|<table class="prose.*?</table>'
    prose = re.sub(rf"(?s){quoted}|<[^>]*>", " ", render(terms={}))
    return render(terms=terms_in(prose, result.metric))
