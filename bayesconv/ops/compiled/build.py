"""Compiles the kernel. The package's build runs this, so it imports only the standard library."""

import hashlib
import os
import shlex
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "core"
# Holds the reason, where the last build failed.
FAILURE = FOLDER / "failure.txt"
FLAGS = ["-std=c++17", "-ffp-contract=fast", "-fno-math-errno", "-pthread", "-Wall", "-Wextra"]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def binary() -> Path:
    """The binary's path. It holds a hash of the sources, so that a stale binary is never loaded."""
    texts = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("[a-z]*")))
    return FOLDER / f"kernel-{hashlib.sha256(texts).hexdigest()[:12]}.so"


def build(folder: Path | None = None) -> Path:
    """Returns the binary, or else `FAILURE`; each in `folder`, if one is given."""
    folder = folder or FAILURE.parent
    target, failure = folder / binary().name, folder / FAILURE.name
    draft = folder / f"draft-{os.getpid()}.so"
    options = ["-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-o", str(draft), "-ldl"]
    for old in [failure, *folder.glob("kernel-*.so")]:
        old.unlink(missing_ok=True)
    try:
        command = [*compiler(), *FLAGS, str(SOURCES / "ops.cc"), *options]
        subprocess.run(command, check=True, capture_output=True, text=True)
        return draft.replace(target)
    except (OSError, subprocess.CalledProcessError) as error:
        failure.write_text((getattr(error, "stderr", None) or str(error))[:2000])
        return failure


if __name__ == "__main__":
    if (made := build()) == FAILURE:
        raise SystemExit(made.read_text())
