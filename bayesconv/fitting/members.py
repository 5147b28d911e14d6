"""Trains the members of one network, by each method in turn."""

from typing import Any

from bayesconv.fitting import setups
from bayesconv.fitting.checkpoint import Checkpoint, saved_call
from bayesconv.fitting.job import Job, Options
from bayesconv.fitting.selection import Selection
from bayesconv.inference.examples import Examples
from bayesconv.predictors.draws import Draws
from bayesconv.utils import data
from bayesconv.utils.types import Network


def trained(network: Network, given: Examples, likelihood: Any, options: Options) -> Draws:
    """The draws of the best method, with their `held_out` and the table of all the methods."""
    if (earlier := saved_call(options.checkpoint)).is_of_version_6:
        options = options._replace(augment=None, may_use_muon=False)
    job = Job(network, given, likelihood, options)
    first, tried = setups.choose(job, options.deadline, earlier.setup)
    task, saved = first.method.task, None
    if options.checkpoint is not None:
        settings = [options.seed, task.batch_size, task.target.size, options.methods is None]
        call = [[a for a in given.batch if a is not None], task.folds[:3], settings]
        saved = Checkpoint(options.checkpoint, call, first.scorer.held_out.gradients)
    draws = Selection(first, options, saved).result()
    draws.held_out_targets = data.take(given.batch.y, slice(task.folds.held_out[0], None))
    draws.diagnostics |= {
        "members": task.members,
        "draws": len(draws),
        "pretrained": bool(task.learned),
        **setups.described(job, task, tried),
    }
    return draws
