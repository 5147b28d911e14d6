"""Interleaved timing, peak memory, and a description of the machine."""

import json
import os
import platform
import resource
import statistics
import time
from pathlib import Path


def interleaved(functions, rounds=7, seconds=0.1):
    """Median seconds per call of each function. They take turns, so that drift hits all alike."""
    repeats = {}
    for name, function in functions.items():
        function()
        start = time.perf_counter()
        function()
        repeats[name] = max(1, int(seconds / (time.perf_counter() - start)))
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            for _ in range(repeats[name]):
                start = time.perf_counter()
                function()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def peak_megabytes():
    """This process's largest resident size so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if platform.system() == "Darwin" else peak / 2**10


def use_one_core():
    """For runs that are compared by their CPU time. Call it before TensorFlow does any work."""
    import tensorflow as tf
    from threadpoolctl import threadpool_limits

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    threadpool_limits(1)


def machine():
    """The processor, TensorFlow's version, and whether oneDNN is on."""
    import tensorflow as tf

    from bayesconv.ops import support

    name, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():
        text = info.read_text()
        models = [line.split(": ")[1] for line in text.splitlines() if "model name" in line]
        name = (models[0] if models else name) + (" (AVX-512)" if "avx512f" in text else "")
    with tf.device("CPU"):
        onednn = "on" if support.has_groups(tf.zeros(1)) else "off"
    return f"{name}, {os.cpu_count()} cores, TensorFlow {tf.__version__}, oneDNN {onednn}"


def read_results(log):
    """What `add_result` has written to the file `log`, by key. The file is made if need be."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    return {tuple(key): found for key, found in map(json.loads, log.read_text().splitlines())}


def add_result(log, results, key, found):
    results[key] = found
    with log.open("a") as file:
        print(json.dumps([key, found]), file=file)


def resumed(log, keys, run, *arguments):
    """`run(*key, *arguments)` for each key. What the file `log` holds is not made again."""
    results = read_results(log)
    for key in (key for key in keys if key not in results):
        add_result(log, results, key, run(*key, *arguments))
    return results


def print_row(*cells):
    """One row of a Markdown table."""
    text = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(text) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
