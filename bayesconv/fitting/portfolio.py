"""What `fit` makes of its argument `network`: closed-form heads, members, and their mixture."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bayesconv import likelihoods
from bayesconv.conversion import starts
from bayesconv.fitting import defaults, members
from bayesconv.fitting.job import Options, ordinary, seconds_of_pass
from bayesconv.inference import examples
from bayesconv.inference.examples import Examples
from bayesconv.inference.process import fitting as process
from bayesconv.inference.process.readout import Unsuited
from bayesconv.inference.streaming.held import Held, common_places
from bayesconv.prediction import unequal
from bayesconv.predictors.comparison import compare
from bayesconv.predictors.diagnostics import Diagnostics
from bayesconv.predictors.mixture.predictor import leading_draws, mix
from bayesconv.utils import data
from bayesconv.utils.types import Network

# Beside an answer that there is already, a network is not begun without the seconds to trace it, to
# take some steps, which are so many passes of one example, and to pass over the examples twice.
_LEAST_SECONDS, _LEAST_PASSES, _SCORINGS = 3.0, 5000, 2


class Portfolio:
    """The predictors that one call of `fit` has made so far, and a row of diagnostics for each."""

    def __init__(self, given: Examples, likelihood: Any, options: Options) -> None:
        self._given, self._likelihood, self._options = given, likelihood, options
        self._parts, self._rows = dict[str, Any](), list[dict[str, Any]]()
        self._held = dict[str, Held]()
        # The members' rows are named for their methods. This has the row of each part's winner.
        self._row_of = dict[str, str]()

    def _note(self, method: str, outcome: str, seconds: float = 0.0) -> None:
        scores = dict.fromkeys(["nll", "standard_error", "steps"])
        self._rows.append({"method": method, **scores, "seconds": seconds, "outcome": outcome})

    def _head(self, network: Network | None, width: int | None) -> tuple[Any, Held] | str:
        """The Gaussian process on this network's features; or why the job has no closed form."""
        options = self._options
        shared = options.ordered, options.unseen, options.seed, options.verbose
        request = process.Request(*shared, width, options.standardize, options.deadline)
        try:
            return process.fitted(network, self._given, likelihoods.get(self._likelihood), request)
        except Unsuited as reason:
            return str(reason).partition(". ")[0]

    def _add_head(self, name: str, network: Network | None, width: int | None = None) -> Any:
        began = time.monotonic()
        made = self._options.team.by_chief(lambda: self._head(network, width))
        if isinstance(made, str):
            self._note(name, f"not tried: {made}")
            return None
        head, self._held[name] = made
        self._parts[name] = head
        self._note(name, f"inputs read as {head.diagnostics['features']}", time.monotonic() - began)
        return head

    def _add_head_if_pretrained(self, name: str, network: Network) -> Any:
        """A forecast gets none, so that its result can be rolled out."""
        options, x = self._options, self._given.batch.x
        is_wanted = not options.ordered if options.methods is None else "head" in options.methods
        if not is_wanted or options.pretrained is False:
            return None
        if not starts.has_trained_kernels(network := ordinary(network, x)):
            return None
        shapes = process.output_shapes(network, x)
        return (
            self._add_head(name, network, shapes[0][0]) if list(map(len, shapes)) == [1] else None
        )

    def _is_late_for(self, network: Network) -> bool:
        if math.isinf(self._options.deadline):
            return False
        x = self._given.batch.x
        passes = _LEAST_PASSES + _SCORINGS * data.count(x)
        needed = _LEAST_SECONDS + passes * seconds_of_pass(network, x)
        return self._options.deadline - time.monotonic() < needed

    def _add_members(self, name: str, network: Network, head: Any, index: int, left: int) -> None:
        """The `index`-th network gets an equal share of the time with those that are `left`."""
        options, now = self._options, time.monotonic()
        if len(self._parts) and options.team.agreed(self._is_late_for(network)):
            self._note(name, "not tried: out of time")
            return
        options = options._replace(deadline=now + (options.deadline - now) / left)
        if index and options.checkpoint is not None:
            options = options._replace(checkpoint=Path(options.checkpoint, str(index)))
        if head is not None:
            own = next(self._held[key] for key, part in self._parts.items() if part is head)
            _, y, mask, p = own.at(self._given.held().places)
            nll = compare({"head": p}, y, mask=mask)[0]["nll"]
            options = options._replace(nll_of_head=nll)
            # A pretrained network's head has tried both kinds of input, at far less cost.
            if head.diagnostics["features"] == "raw" and options.standardize is None:
                options = options._replace(keeps_inputs=True)
        draws, self._held[name] = members.trained(network, self._given, self._likelihood, options)
        self._parts[name] = draws
        prefix = "" if name == "networks" else f"{name}: "
        rows = draws.diagnostics["candidates"]
        self._row_of[name] = prefix + draws.diagnostics["method"]
        self._rows += [row | {"method": prefix + row["method"]} for row in rows]

    def fitted(self, network: Network | Mapping[str, Network] | None) -> Any:
        """The mixture of all that the argument stands for; or its only part."""
        if network is None:
            x, y = examples.single_array(self._given.batch.x), self._given.batch.y
            likelihood = likelihoods.single(self._likelihood)
            head = None if defaults.has_masks(x, y, likelihood) else self._add_head("head", None)
            layout = head and head.diagnostics["features"]
            self._add_members("networks", defaults.network(x, y, likelihood, layout), head, 0, 1)
            return self._result()
        named = dict(network) if isinstance(network, Mapping) else {"networks": network}
        heads = {
            name: self._add_head_if_pretrained("head" if len(named) == 1 else f"{name}: head", each)
            for name, each in named.items()
        }
        for index, (name, each) in enumerate(named.items()):
            self._add_members(name, each, heads[name], index, len(named) - index)
        return self._result()

    def _give_held_out(self) -> tuple[Any, Any]:
        """Gives the parts the held-out examples that all have. Returns the targets and weights."""
        places, frame = common_places(list(self._held.values())), self._given.schema.frame
        for name, part in self._parts.items():
            _, y, weights, p = self._held[name].at(places)
            part.held_out_targets = y
            part.held_out = unequal.within(p, weights > 0) if frame and frame.has_masks else p
        return y, weights

    def _result(self) -> Any:
        y, mask = self._give_held_out()
        if len(self._parts) == 1:
            ((name, result),) = self._parts.items()
            known, method = result.diagnostics, {"method": result.diagnostics.get("method", name)}
        else:
            result = mix(self._parts, y, mask=mask)
            has_draws = any("candidates" in part.diagnostics for part in self._parts.values())
            known = leading_draws(result).diagnostics if has_draws else {}
            method = {"method": "mix", "weights": result.weights, "draws": len(result)}
            self._note("mix", ", ".join(f"{w:.0%} {name}" for name, w in result.weights.items()))
            name = "mix"
        ranked = compare(self._parts | {name: result}, y, mask=mask)
        errors = {self._row_of.get(r["name"], r["name"]): r["standard_error"] for r in ranked}
        nlls = {row["name"]: {"nll": row["nll"]} for row in ranked}
        rows = [row | nlls.get(row["method"], {}) for row in self._rows]
        if name not in self._row_of:
            # A method's own error is to the best of the members, which is not the best here.
            rows = [row | {"standard_error": errors.get(row["method"])} for row in rows]
        result.diagnostics = Diagnostics(known | method | {"candidates": rows})
        return result
