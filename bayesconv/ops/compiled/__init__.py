"""The optional C++ kernel for float32 on a CPU. `docs/kernel.md` describes it."""
