"""`geomjax risk`: relate held-out B-scores to an outcome, to grades and to visits."""

from pathlib import Path

import jax
import numpy as np

from geomjax import viz
from geomjax._core.values import is_number, normalise_category
from geomjax.analysis import Estimate, changes, fit_risk
from geomjax.errors import InputError
from geomjax.io.cohort.subjects import Subjects
from geomjax.pipelines.common import summary
from geomjax.pipelines.common.analysis import CohortAnalysis
from geomjax.pipelines.common.fit_options import FitOptions
from geomjax.pipelines.common.fit_report import create_grades_section, get_grade_labels
from geomjax.pipelines.common.labelled_subset import LabelledSubset
from geomjax.pipelines.common.labels import Groups, find_unknown, parse_groups
from geomjax.pipelines.common.run import CommandResult, CommandRun
from geomjax.pipelines.common.study import ColumnOptions, Study
from geomjax.pipelines.common.visits import Visits
from geomjax.viz.page import Section

_SCORES_FILE, _CHANGES_FILE = "risk.csv", "risk_changes.csv"
_BSCORE_PASSES = 4  # over the cohort; an estimate for the progress display


def run_risk(
    run: CommandRun,
    source: Path,
    columns: ColumnOptions,
    options: FitOptions,
    *,
    outcome: str | None,
    event: tuple[str, ...],
    visit: str | None,
) -> CommandResult:
    """Compare the geodesic B-score with the Euclidean one. `event` are labels in `outcome`."""
    files = [_SCORES_FILE, _CHANGES_FILE] if visit else [_SCORES_FILE]
    analysis = CohortAnalysis(run, source, columns, "risk", files)
    outcomes = _parse_outcomes(analysis.subjects, outcome, event) if outcome else None
    visits = Visits.from_table(analysis.subjects, columns, visit) if visit else None
    options = analysis.read_study(
        options,
        scale_free_cells=options.list_scale_free_cells(["", "pdm"]),
        tested_columns=[outcome, visit],
    )
    LabelledSubset(analysis.study).draw_partitions()  # raises before the long computation

    spaces = {"Euclidean": options}
    if options.space != "pdm":
        spaces = {
            "Geodesic": options,
            "Euclidean": FitOptions("pdm", scale=options.scale, pose=options.pose),
        }
    scores = {}
    with jax.enable_x64(options.float64):
        atlases = analysis.fit_atlases(spaces)
        study, subset = analysis.study, LabelledSubset(analysis.study)
        work = _BSCORE_PASSES * len(study.cohort)
        run.progress.plan_stages({f"{name} B-score": work for name in spaces})
        for name, (space, _) in atlases.items():
            with run.progress.track_stage(f"{name} B-score"):
                scores[name] = subset.compute_heldout_scores(space)
            separation = summary.describe_heldout_scores(study, scores[name])
            run.summary[name] = f"diseased against healthy: {separation}"
    main_scores = next(iter(scores.values()))
    if unscored_count := int(np.isnan(main_scores).sum()):
        run.summary["No score"] = f"{unscored_count}, which lie too far from the disease geodesic"

    results = {"bscore_heldout": main_scores, "euclidean_heldout": scores["Euclidean"]}
    if outcomes:
        results |= _add_risks(run, study, scores, outcomes.select_rows(study.rows))
    run.sections.append(create_grades_section(study, main_scores, list(study.cohort.names)))
    if visits:
        _add_changes(run, study, main_scores, visits)
    analysis.add_results(_SCORES_FILE, results)
    return analysis.commit("Risk", outcome=outcome, event=event, visit=visit)


def _parse_outcomes(subjects: Subjects, column: str, event_labels: tuple[str, ...]) -> Groups:
    """Return the rows with the event as `diseased`, and the other known rows as `healthy`."""
    groups = parse_groups(subjects, column, (), event_labels)
    groups = groups._replace(healthy=~groups.diseased & ~find_unknown(groups.labels))
    if not groups.healthy.any():
        raise InputError(
            f"No subject is known to be without the outcome in the column '{column}'. An empty "
            "cell means unknown, so write a label such as 'no'."
        )
    _check_outcome_codes(groups, column)
    return groups


def _check_outcome_codes(groups: Groups, column: str) -> None:
    """Reject a single negative number beside other non-events, which may be a missing value."""
    labels = {*map(normalise_category, groups.labels[groups.is_labelled].tolist())}
    negative = {label for label in labels if label.startswith("-") and is_number(label)}
    non_events = {*map(normalise_category, groups.labels[groups.healthy].tolist())}
    if len(negative) == 1 and negative < non_events:
        raise InputError(
            f"In the column '{column}', {min(negative)} may mean unknown or no event. Empty those "
            f"cells if it means unknown, and otherwise write '{min(non_events - negative)}'."
        )


def _add_risks(
    run: CommandRun, study: Study, scores: dict[str, np.ndarray], outcomes: Groups
) -> dict[str, np.ndarray]:
    """Fit a risk to each kind of score, and return the table's columns for the first."""
    mask = outcomes.is_labelled & np.isfinite(np.stack([*scores.values()])).all(axis=0)
    has_event = outcomes.diseased[mask]
    other_labels = sorted(set(outcomes.labels[mask][~has_event].tolist()))
    listed_labels = ", ".join(map(repr, other_labels[: summary.MAX_LISTED_LABELS]))
    run.summary["Outcome"] = (
        f"{has_event.sum():,} with it, {(~has_event).sum():,} without (labelled {listed_labels}), "
        f"{(~outcomes.is_labelled).sum():,} unknown"
    )
    persons = None if study.persons is None else study.persons[mask]
    risks = {name: fit_risk(scores[name][mask], has_event, persons=persons) for name in scores}
    table = [("score", "median risk with the outcome", "without")]
    for name, risk in risks.items():
        line = f"odds ratio {risk.odds_ratio:.3g} per unit"
        if risk.penalised:
            line += (
                ", by Firth's penalty since the score separates the outcomes completely or nearly"
            )
        run.summary[f"{name} risk"] = f"{line}; {summary.describe_separation(risk.separation)}"
        medians = (np.median(risk.scores[risk.outcome == value]) for value in (True, False))
        with_event, without_event = (f"{Estimate(*risk.at(median)):.1%}" for median in medians)
        table.append((name, with_event, without_event))
    text = "Logistic regression of the outcome on the held-out score. Bands are 95% intervals."
    run.sections.append(Section("Risk of the outcome", text, {"": viz.risk(risks)}, table))
    main_name = next(iter(scores))
    with np.errstate(invalid="ignore"):  # a score can be NaN
        estimates = risks[main_name].at(scores[main_name])
    return dict(zip(("risk", "risk_low", "risk_high"), estimates, strict=True))


def _add_changes(run: CommandRun, study: Study, scores: np.ndarray, visits: Visits) -> None:
    mask = np.isfinite(scores) & np.isfinite(visits.times[study.rows])
    times, persons, sides, person_cells = (column[study.rows][mask] for column in visits)
    result = changes(scores[mask], persons, times, sides=sides)
    run.summary["Change"] = (
        f"{result.mean_change:.2f} from first to last visit in {len(result.change):,} series; "
        f"{result.mean_rate:.3g} per unit of time"
    )
    names, labels = np.array(study.cohort.names)[mask], np.asarray(get_grade_labels(study))[mask]
    table = {
        "person": person_cells[result.first],
        "first": names[result.first],
        "last": names[result.last],
        "change": result.change,
        "rate": result.rate,
    }
    run.add_table(_CHANGES_FILE, table)
    text = "By the group at the first visit. All of a person's visits are scored by one B-score."
    figure = viz.changes(result, labels, names)
    run.sections.append(Section("Change between visits", text, {"": figure}))
