"""Times bayesconv beside its peers, each in a process of its own, taking turns.

pip install torch && pip install --no-deps bayesian-torch keras-proba
python -m benchmarks.peers [network ...] [--ops] [--bfloat16]

`--against FOLDER` needs no peer: it times another checkout of bayesconv beside this one.
"""

import argparse
import functools
import itertools
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

from benchmarks import timing
from benchmarks.contenders import DRAWS, LIBRARIES, PASSES, PLAIN
from benchmarks.networks import TASKS

PEERS = list(LIBRARIES)[3:]


def seconds(function):
    """Per call; quick ones are repeated."""
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < 0.2:
        function()
        calls += 1
    return (time.perf_counter() - start) / calls


def serve(pipe, make):
    """Picks the best set-up for each kind of work, then times what it is asked to."""
    best = {}
    for name, setups in make().items():
        for setup in setups:
            setup()
        best[name] = min(setups, key=seconds) if len(setups) > 1 else setups[0]
    pipe.send(list(best))
    while (name := pipe.recv()) is not None:
        pipe.send(seconds(best[name]))
    pipe.send(timing.peak_megabytes())


def race(makers, rounds):
    """Median seconds by kind of work and library, and each library's peak memory."""
    context, pipes, times = multiprocessing.get_context("spawn"), {}, {}
    for library, make in makers.items():
        pipes[library], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, make), daemon=True).start()
        theirs.close()
        for name in pipes[library].recv():
            times.setdefault(name, {})[library] = []
    for _ in range(rounds):
        for name, by_library in times.items():
            for library, values in by_library.items():
                pipes[library].send(name)
                values.append(pipes[library].recv())
    for pipe in pipes.values():
        pipe.send(None)
    medians = {n: {k: statistics.median(v) for k, v in row.items()} for n, row in times.items()}
    return medians, {library: pipe.recv() for library, pipe in pipes.items()}


def our_ops():
    from benchmarks import ops

    return {
        (name, backward): [ops.batched(w, backward, layout) for layout in ("NHWBC", "BNHWC")]
        for name, w in (ops.WORKLOADS | ops.DEPTHWISE).items()
        for backward in (False, True)
    }


def torch_ops(workloads):
    """PyTorch's grouped convolution, with channels first in memory or last."""
    import torch

    def run(x, kernel, upstream, stride, groups):
        convolve = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
        with torch.set_grad_enabled(upstream is not None):
            y = convolve(x, kernel, None, stride, kernel.shape[-1] // 2, groups=groups)
        return y if upstream is None else torch.autograd.grad(y, [x, kernel], upstream)

    def tensors(*shape):
        last = torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        return [last.contiguous().requires_grad_(), last.requires_grad_()]

    work = {}
    for name, workload in workloads.items():
        kernels, n, spatial, depth_in, depth_out, size, stride, _, groups = workload
        xs = tensors(n, kernels * depth_in, *spatial)
        ys = tensors(n, kernels * depth_out, *(each // stride for each in spatial))
        filters = tensors(kernels * depth_out, depth_in // groups, *[size] * len(spatial))
        for backward in (False, True):
            work[name, backward] = [
                functools.partial(run, x, kernel, y if backward else None, stride, kernels * groups)
                for x, kernel, y in zip(xs, filters, ys, strict=True)
            ]
    return work


def compare_ops(rounds):
    from benchmarks.ops import DEPTHWISE, WORKLOADS

    plain = {name: tuple(workload) for name, workload in (WORKLOADS | DEPTHWISE).items()}
    times, _ = race({"ours": our_ops, "torch": functools.partial(torch_ops, plain)}, rounds)
    timing.print_header("PyTorch / bayesconv", "forward", "forward + backward")
    for name in plain:
        timing.print_row(
            name, *(times[name, b]["torch"] / times[name, b]["ours"] for b in (False, True))
        )


def compare_precisions(rounds):
    ours = functools.partial(LIBRARIES["bayesconv"], TASKS["reference"], ["reparameterization"])
    policies = ["float32", "mixed_bfloat16"]
    times, _ = race({policy: functools.partial(ours, policy) for policy in policies}, rounds)
    timing.print_header("reference", "float32 / mixed_bfloat16")
    for name, row in times.items():
        timing.print_row(name, row["float32"] / row["mixed_bfloat16"])


def in_checkout(folder, *args):
    sys.path.insert(0, folder)
    import bayesconv

    if not Path(bayesconv.__file__).is_relative_to(folder):
        raise SystemExit(f"--against must hold a `bayesconv` package. Received: {folder}")
    return LIBRARIES["bayesconv"](*args)


def estimators_of(network):
    return ["reparameterization"] + ["flipout"] * (network == "reference")


def compare_checkouts(other, networks, rounds):
    folders = {"this": Path(__file__).parents[1], "other": other}
    for network in networks:
        arguments = TASKS[network], estimators_of(network)
        makers = {
            name: functools.partial(in_checkout, str(folder.resolve()), *arguments)
            for name, folder in folders.items()
        }
        timing.print_header(f"{network}, ms", *folders, "this / other")
        for name, row in race(makers, rounds)[0].items():
            if "other" in row:
                times = (round(row[k] * 1e3, 1) for k in folders)
                timing.print_row(name, *times, row["this"] / row["other"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "networks", nargs="*", help=f"of {list(TASKS)}; by default all, and both options"
    )
    parser.add_argument("--ops", action="store_true", help="compare the op with PyTorch's")
    parser.add_argument("--bfloat16", action="store_true", help="compare our two precisions")
    parser.add_argument("--against", type=Path, help="compare with this checkout of bayesconv")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    everything = not (options.networks or options.ops or options.bfloat16)
    print(timing.machine())
    if options.against:
        compare_checkouts(options.against, options.networks or TASKS, options.rounds)
        return
    for network in TASKS if everything else options.networks:
        estimators = estimators_of(network)
        makers = {k: functools.partial(f, TASKS[network], estimators) for k, f in LIBRARIES.items()}
        times, memory = race(makers, options.rounds)
        for name, library in itertools.product(["predict", "predict one"], [PLAIN, *PEERS]):
            times[name][library] *= DRAWS / PASSES
        timing.print_header(f"{network}, ms", *LIBRARIES, "fastest peer / bayesconv")
        for name, own in sorted(times.items()):
            row = times[name.removesuffix(", moments").removesuffix(", held")] | own
            fastest = min((row[peer] for peer in PEERS if peer in row), default=None)
            cells = (round(own[k] * 1e3, 1) if k in own else "" for k in LIBRARIES)
            ours = own.get("bayesconv") or own["its shortcuts"]
            timing.print_row(name, *map(str, cells), fastest / ours if fastest else "")
        timing.print_row("peak memory, MB", *(round(memory[k]) for k in LIBRARIES), "")
    if everything or options.ops:
        compare_ops(options.rounds)
    if everything or options.bfloat16:
        compare_precisions(options.rounds)


if __name__ == "__main__":
    main()
