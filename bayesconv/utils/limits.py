"""The most draws, members and chains. A slip of a few zeros would otherwise take all memory."""

from typing import Any

from bayesconv.utils import checks

# Far more than any estimate needs.
DRAWS = 1_000_000
# These are all held at once.
MEMBERS = CHAINS = 10_000


def _within(value: Any, name: str, minimum: int, limit: int) -> int:
    if checks.integer(value, name, minimum) > limit:
        raise checks.refuse(name, f"be within the limit of {limit:,}", value)
    return int(value)


def draws(value: Any, name: str = "draws", minimum: int = 1) -> int:
    return _within(value, name, minimum, DRAWS)


def members(value: Any, name: str = "members") -> int:
    """The number of members, or of the draws that a training step holds at once."""
    return _within(value, name, 1, MEMBERS)


def chains(value: Any, draws_each: int = 1) -> int:
    count = _within(value, "chains", 1, CHAINS)
    draws(count * draws_each, "draws * chains")
    return count
