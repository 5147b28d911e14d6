"""The last method: the best draws so far, under views of the input."""

import itertools
import time
from collections.abc import Sequence

import numpy as np

from bayesconv.calibration.by_example import Picked
from bayesconv.fitting.held_out import HeldOut
from bayesconv.fitting.method import MemberDraws
from bayesconv.fitting.task import Task
from bayesconv.inference import input_views
from bayesconv.predictors.views.candidates import Group
from bayesconv.predictors.views.view import View
from bayesconv.utils.progress import progress

# Views are chosen on at most so many examples.
_EXAMPLES = 2000


def groups_for(task: Task) -> list[Group]:
    """The candidates. A forecast has none, since its answer moves with any view."""
    if task.is_ordered:
        return []
    held = task.target.data
    return input_views.suited(held.program.net, held.x, held.trace.outputs)


def chosen(
    task: Task, held_out: HeldOut, sample: MemberDraws, deadline: float, verbose: bool
) -> list[View]:
    """The views under which the last draws of the validators do best, of those tried in time."""
    rows, groups = task.folds.scored, groups_for(task)
    rows = rows[:: -(-len(rows) // _EXAMPLES)]
    validators = len(task.folds.validators_of(rows))

    def predict(views: Sequence[View]) -> list[Picked]:
        by_view = np.arange(validators * len(views)).reshape(validators, -1).T.ravel()
        predicted = held_out.picked(sample.last(1), rows, views)
        return [each._replace(params=each.params[:, :, :, by_view]) for each in predicted]

    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, groups)
    with progress(len(groups), "Fitting: views", verbose) as bar:
        likelihoods = task.target.outputs.likelihoods
        return input_views.choose(likelihoods, in_time, predict, input_views.MOST_VIEWS, bar)
