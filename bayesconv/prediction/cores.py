"""Shares NumPy's work on the elements of a prediction among the cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from bayesconv.ops import execution
from bayesconv.utils import data
from bayesconv.utils.progress import SILENT, Bar

# NumPy lets threads run together only within its calls, so more of them would gain little.
_MOST_THREADS = 4


def each_part(work: Callable[[slice], None], total: int, size: int, bar: Bar = SILENT) -> None:
    """Calls `work` on slices of `size` that cover `total` elements, in any order or at once."""

    def run(span: tuple[int, int]) -> int:
        work(slice(span[0], sum(span)))
        return span[1]

    spans, threads = data.spans(total, size), min(execution.threads(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        for count in (pool.map if len(spans) > threads > 1 else map)(run, spans):
            bar.update(count)
