"""Adds the compiled kernel to the wheel, or the reason why it could not be built."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernel(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, "bayesconv/ops/compiled/build.py")))["build"]
        # The checkout may be read-only. Only an editable install needs the kernel in it.
        self._work = tempfile.TemporaryDirectory()
        made = build() if version == "editable" else build(Path(self._work.name))
        if version != "editable":
            build_data["force_include"][str(made)] = f"bayesconv/ops/compiled/{made.name}"
        if made.suffix == ".so":
            # It links to nothing of Python's, so it serves every version.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        else:
            self.app.display_warning(f"Building without the compiled kernel: {made.read_text()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._work.cleanup()
