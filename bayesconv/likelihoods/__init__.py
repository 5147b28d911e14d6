"""Observation models: what a network's outputs say about the targets."""

from collections.abc import Mapping, Sequence
from typing import Any

from bayesconv.likelihoods.base import Likelihood
from bayesconv.likelihoods.classification import Bernoulli, Categorical
from bayesconv.likelihoods.regression import Gaussian, Heteroscedastic, Poisson, StudentT
from bayesconv.utils import checks, config

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "Poisson",
    "StudentT",
]

# One likelihood, or a dict or list of them for a network with several outputs.
Likelihoods = Likelihood | Mapping[str, Likelihood] | Sequence[Likelihood]
# The same, where each may be given by its name.
LikelihoodArgument = str | Likelihood | Mapping[str, str | Likelihood] | Sequence[str | Likelihood]

_NAMED = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "heteroscedastic": Heteroscedastic,
    "student_t": StudentT,
    "poisson": Poisson,
}


def get(identifier: Any) -> Any:
    """The likelihood that an argument stands for; a dict or list of them for several outputs."""
    if isinstance(identifier, Mapping) and "class_name" not in identifier:
        return {name: get(value) for name, value in identifier.items()}
    if isinstance(identifier, list | tuple):
        return [get(value) for value in identifier]
    return single(identifier)


def single(identifier: Any) -> Likelihood:
    """The likelihood of one output."""
    if isinstance(identifier, Mapping | list | tuple) and "class_name" not in identifier:
        raise checks.refuse("likelihood", "be a single one, for a single output", identifier)
    return config.resolve(identifier, "likelihood", Likelihood, _NAMED)
