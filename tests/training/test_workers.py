"""Two local processes under `MultiWorkerMirroredStrategy`."""

import concurrent.futures
import json
import os
import socket

import pytest

import bayesconv as bc
from tests.helpers import ROOT, python


def on_two_workers(script, folder):
    """What each printed, run in `folder`."""
    with socket.socket() as first, socket.socket() as second:
        for free in (first, second):
            free.bind(("127.0.0.1", 0))
        workers = [f"127.0.0.1:{free.getsockname()[1]}" for free in (first, second)]

    def work(index):
        cluster = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}}
        code = (
            "import os, runpy, sys; sys.path.insert(0, os.getcwd()); os.chdir(sys.argv[1]);"
            "runpy.run_path(sys.argv[2], run_name='__main__')"
        )
        env = os.environ | {"TF_CONFIG": json.dumps(cluster)}
        return python(code, folder, ROOT / script, env=env)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(work, range(2)))


@pytest.mark.slow
def test_two_workers_train_and_predict_like_one_process(tmp_path):
    assert all("done" in each for each in on_two_workers("tests/training/worker.py", tmp_path))


@pytest.mark.slow
def test_the_example(tmp_path):
    printed = on_two_workers("examples/multi_worker.py", tmp_path)
    saved = bc.Draws.load(tmp_path / "draws.h5").evaluate(*bc.datasets.digits()[1])["accuracy"]
    assert [each.split()[-1] for each in printed] == [f"{saved:.4f}"] * 2
    assert saved > 0.9
