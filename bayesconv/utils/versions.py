"""All that depends on the version of TensorFlow or Keras."""

import inspect
from typing import Any

import keras
import tensorflow as tf


def _is_before(module: Any, major: int, minor: int) -> bool:
    return tuple(map(int, module.__version__.split(".")[:2])) < (major, minor)


# With one input channel, a stride along the last axis and an output one wide on that axis, oneDNN's
# convolution leaves some of its outputs unwritten.
MISREADS_NARROW_IMAGES = _is_before(tf, 2, 22)
# A Functional model puts its own `training` flag in the place of one that a layer was called with.
OVERRIDES_PINNED_FLAGS = _is_before(keras, 3, 16)

# Arguments that Keras's classes have gained since 3.13.2, with the defaults that change nothing.
_LATER_ARGUMENTS = {
    "input_axes": None,
    "output_axes": None,
    "renorm": False,
    "renorm_clipping": None,
    "renorm_momentum": 0.99,
    "use_gate": False,
    "sliding_window": None,
    "oov_method": "floormod",
    "salt": None,
    "label_smoothing": 0.0,
    "ignore_class": None,
}
_HOMES = {f"keras.{name}": name for name in ("initializers", "layers", "losses", "metrics")}


def readable(saved: Any) -> Any:
    """A config that a later Keras wrote, less the unused arguments that this one would refuse."""
    if type(saved) in (list, tuple):
        return type(saved)(map(readable, saved))
    if not isinstance(saved, dict):
        return saved
    cleaned = {key: readable(value) for key, value in saved.items()}
    home = getattr(keras, _HOMES.get(str(saved.get("module")), ""), None)
    cls = getattr(home, str(saved.get("class_name")), None)
    if cls is not None and isinstance(arguments := cleaned.get("config"), dict):
        for name in _LATER_ARGUMENTS.keys() & arguments.keys():
            is_known = name in inspect.signature(cls.__init__).parameters
            if not is_known and arguments[name] == _LATER_ARGUMENTS[name]:
                del arguments[name]
    return cleaned
