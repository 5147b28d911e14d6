"""The progress bar of long runs."""

from tqdm import tqdm


def progress(total: int | None, description: str, verbose: bool = True) -> tqdm:
    """A progress bar that appears only once a run has taken two seconds."""
    return tqdm(total=total, desc=description, delay=2, leave=False, disable=not verbose)


Bar = tqdm
SILENT = tqdm(disable=True)
