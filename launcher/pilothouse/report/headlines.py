"""What a training run's report opens with: how far it is, when it ends, what it costs, and how good it is."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from pilothouse.planning.cost.likely import Likely
from pilothouse.report import quality
from pilothouse.report.forecast import DAY_S, RunForecast
from pilothouse.report.history import RUNNING
from pilothouse.report.model import RunReport
from pilothouse.text import short_count
from pilothouse.values.site import dollars
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.telemetry.throughput import figure

_FEW_DAYS = 3  # a finish that is this near, or a range this narrow, has its time of day
_LOSSES_AVERAGED = 100  # at most, and no more than a hundredth of all


@dataclass(frozen=True)
class Headline:
    title: str
    value: str
    details: tuple[str, ...] = ()
    share: float | None = None  # of what was planned


def headlines(report: RunReport) -> list[Headline]:
    """A benchmark has none, and a plain log that is still going on only its finish."""
    if report.is_training:
        found = [make(report) for make in (_tokens, _finish, _spending, _loss, _scores)]
    else:
        found = [_finish(report)] if report.history.plain and report.status == RUNNING else []
    return [dataclasses.replace(each, details=tuple(filter(None, each.details))) for each in found if each]


def _tokens(report: RunReport) -> Headline | None:
    done, forecast, parent = report.tokens_trained, report.forecast, report.history.parent
    if done is None:
        return None
    since = f"since {parent}" if parent else ""
    if not (forecast and forecast.planned_tokens):
        return Headline("Tokens trained", short_count(done), (since,))
    share, has_ended = done / forecast.planned_tokens, forecast.basis == "ended"
    percent = f"{share if has_ended else math.floor(share * 1000) / 1000:.1%} of those planned"
    value = f"{short_count(done)} of {short_count(forecast.planned_tokens)}"
    return Headline("Tokens trained", value, (percent, since, _left_out(forecast)), share)


def _finish(report: RunReport) -> Headline | None:
    forecast, attempts = report.forecast, report.history.attempts
    if not forecast:
        return None
    planned = f"the plan estimated {_days(forecast.planned_days.value)}" if forecast.planned_days else ""
    if forecast.basis == "ended":
        ended_at = max((attempt.ended_at for attempt in attempts), default=0)
        if not (ended_at and forecast.days):  # a plain log does not record its end
            return None
        return Headline("Training ended", _date(ended_at), (f"after {_days(forecast.days.value)}", planned))
    if not (left := forecast.days_left):
        return None
    basis = "from its measured steps" if forecast.basis == "measured" else "from the plan, as no step is timed yet"
    if not forecast.finish_at:
        since = "after the log's last step" if report.history.plain else "once it goes on"
        details = (_range(left, _days), since, basis, _left_out(forecast))
        return Headline("Time left (estimated)", _days(left.value), details)
    at = forecast.finish_at
    value = _moment(at.value) if left.high < _FEW_DAYS else _date(at.value)
    likely = _range(at, _moment if left.high - left.low < _FEW_DAYS else _day)
    whole = f"{_days(forecast.days.value)} in all" if forecast.days else ""
    against = "; ".join(filter(None, (whole, planned)))
    details = (likely, f"{_days(left.value)} left, {basis}", against, _left_out(forecast))
    return Headline("Finish (estimated, UTC)", value, details)


def _spending(report: RunReport) -> Headline | None:
    """No price is assumed. Without one it counts GPU-hours, which are the cost at a price of 1."""
    priced = dataclasses.replace(report, price=1.0) if report.price is None else report
    spent, forecast = priced.spent_usd, priced.forecast
    if spent is None or (report.price is None and report.run and report.run.embedded):  # nobody pays for a local run
        return None
    exact: Callable[[float], str]
    if report.price is None:
        title, exact, note = "GPU-hours spent", figure, "for dollars, give --price or a price in the site file"
    else:
        title, exact, note = "Spent", dollars, f"at ${report.price:g} a GPU-hour"

    def rounded(amount: float) -> str:
        if amount < 100_000:
            return exact(float(f"{amount:.3g}"))
        return ("" if report.price is None else "$") + short_count(amount)

    planned = forecast.planned_cost_usd.value if forecast and forecast.planned_cost_usd else 0.0
    details = [f"{spent / planned:.0%} of the plan's estimate, {rounded(planned)}"] if planned else []
    if forecast and forecast.basis != "ended" and (whole := forecast.cost_usd):
        over = round(100 * (whole.value / planned - 1)) if planned else 0
        against = f", {abs(over)}% {'over' if over > 0 else 'under'} the plan" if over else ""
        details += [f"an estimated {rounded(whole.value)} in all{against}", _range(whole, rounded), _left_out(forecast)]
    if idle := (priced.spare_gpu_hours or 0) * (priced.price or 0):
        details.append(f"all include idle spares, assumed at {rounded(idle)} so far")
    return Headline(title, exact(spent), (*details, note), spent / planned if planned else None)


def _loss(report: RunReport) -> Headline | None:
    steps, validated = report.steps, report.validation_loss
    logged = (loss for loss in map(steps.loss, reversed(range(len(steps)))) if loss is not None)
    last = list(itertools.islice(logged, min(max(len(steps) // 100, 1), _LOSSES_AVERAGED)))
    training = quality.fixed(statistics.fmean(last)) if last else ""
    over = f"the mean of the last {len(last)}" if len(last) > 1 else "the last"
    if not validated:
        return Headline("Training loss", training, (f"{over} logged",)) if last else None
    step = max(validated)
    risen = quality.sets_risen(report)
    worse = f"it rose in {_named(risen)}" if risen else ""
    details = (f"at step {step:,}", worse, f"training loss {training}, {over} logged" if last else "")
    return Headline("Validation loss", quality.fixed(validated[step]), details)


def _scores(report: RunReport) -> Headline | None:
    scores, errors = report.scores, report.score_errors
    contamination = _contamination(report)
    if not scores:
        is_asked = report.run and report.run.evaluation.tasks
        return Headline("Scores", "none yet", (contamination,)) if is_asked else None
    editions = {task.partition("@")[0]: task for task in sorted(scores, key=lambda task: max(scores[task]))}
    scores = {task: scores[task] for task in editions.values()}  # an edited task counts once
    newest = {task: max(values) for task, values in scores.items()}
    values = [scores[task][step] for task, step in newest.items()]
    spreads = [errors.get(task, {}).get(step, math.nan) for task, step in newest.items()]
    error = math.hypot(*spreads) / len(spreads)
    mean, within = quality.fixed(statistics.fmean(values)), f"± {quality.fixed(error)}, " if error > 0 else ""
    first, last = min(newest.values()), max(newest.values())
    at = f"at step {last:,}" if first == last else f"at steps {first:,} to {last:,}"
    standing = ""
    if report.reference_scores:
        behind = quality.tasks_behind(report)
        standing = f"clearly behind the reference in {_named(behind)}" if behind else "not clearly behind the reference"
    rest = (standing, contamination)
    if len(scores) == 1:
        return Headline("Score", mean, (f"{within}{_named(list(scores))} {at}", *rest))
    # Only shares of right answers can be averaged.
    if all(each["higher_is_better"] for each in report.score_metrics.values()) and 0 <= min(values) <= max(values) <= 1:
        return Headline("Mean score", mean, (f"{within}of {len(scores)} tasks {at}", *rest))
    return Headline("Scores", counted(len(scores), "task"), (at, *rest))


def _contamination(report: RunReport) -> str:
    if leaked := quality.contaminated_tasks(report):
        return f"the training data has examples of {_named(leaked)}"
    if any(each["problem"] for each in report.contamination):
        return "not all the training data was searched for their examples"
    return "none of their examples was found in the training data" if report.contamination else ""


def _left_out(forecast: RunForecast) -> str:
    names = forecast.uncounted
    return f"not counting phase{'s' if names[1:] else ''} {', '.join(names)}" if names else ""


def _named(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"


def _range(likely: Likely, write: Callable[[float], str]) -> str:
    low, high = write(likely.low), write(likely.high)
    return f"likely {low} to {high}" if low != high else ""


def _days(days: float) -> str:
    return f"{days:,.1f} days" if days >= 2 else duration(days * DAY_S)


def _utc(at: float) -> datetime:
    """A run that would take centuries must still have a report."""
    return datetime.fromtimestamp(min(at, datetime(9999, 1, 1, tzinfo=UTC).timestamp()), UTC)


def _day(at: float) -> str:
    return f"{_utc(at).day} {_utc(at):%b}"


def _date(at: float) -> str:
    return f"{_day(at)} {_utc(at).year}"


def _moment(at: float) -> str:
    return f"{_day(at)} {_utc(at):%H:%M}"
