import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "agg")

import keras
import pytest
from hypothesis import HealthCheck, settings
from tensorflow.python.util import tf_stack

# Each traced op notes where it was made. Under pytest's deep stack that is a twentieth of the time.
tf_stack.extract_stack = lambda *_, stack=tf_stack.extract_stack(), **__: stack  # noqa: B008

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True, scope="module")
def quick_collection():
    """Much of what TensorFlow traces lives on, and scanning it anew slows every later test."""
    gc.set_threshold(50_000)
    gc.collect()
    gc.freeze()
