"""Trains the members of one network, by each method in turn."""

from typing import Any

from bayesconv.fitting import setups
from bayesconv.fitting.checkpoint import Checkpoint, saved_call
from bayesconv.fitting.folds import Folds
from bayesconv.fitting.held_out import Others
from bayesconv.fitting.job import Job, Options
from bayesconv.fitting.selection import Selection
from bayesconv.inference.examples import Examples
from bayesconv.inference.streaming import held
from bayesconv.inference.streaming.held import Held
from bayesconv.inference.streaming.survey import Survey, find
from bayesconv.predictors.draws import Draws
from bayesconv.utils.types import Network


def _all_held(job: Job, stream: Survey, selection: Selection, own: Held, dealt: Folds) -> Held:
    """With a stream's further held-out examples, as far as one more pass finds them in time."""
    parts = [own]
    for keys, batch in stream.rest(job.options.deadline):
        validators = dealt.of_others[:, find(keys, stream.others)[0]]
        prediction = selection.predicted(Others(job.as_declared(batch.x), validators))
        parts.append(Held(stream.places(keys), batch.y, batch.sample_weight, prediction))
    return held.joined(parts)


def trained(
    network: Network, given: Examples, likelihood: Any, options: Options
) -> tuple[Draws, Held]:
    """The draws of the best method, with the table of all the methods; and what they held out."""
    team = options.team
    if (earlier := team.by_chief(lambda: saved_call(options.checkpoint))).is_of_version_6:
        options = options._replace(augment=None, may_use_muon=False)
    job = Job(network, given, likelihood, options)
    first, tried = setups.choose(job, options.deadline, earlier.setup)
    task, saved = first.method.task, None
    if options.checkpoint is not None:
        settings = [options.seed, task.batch_size, task.target.size, options.methods is None]
        call = [[a for a in given.batch if a is not None], task.folds[:3], settings]
        saved = Checkpoint(options.checkpoint, call, first.scorer.held_out.gradients)
    draws = (selection := Selection(first, options, saved)).result()
    own = given.held(draws.held_out)
    if stream := given.of_held_out:
        own = team.by_chief(lambda: _all_held(job, stream, selection, own, task.folds))
    draws.diagnostics |= {
        "members": task.members,
        "draws": len(draws),
        "pretrained": bool(task.learned),
        **setups.described(job, task, tried),
    }
    return draws, own
