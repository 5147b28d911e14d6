"""Finds out which convolutions this process can run and differentiate.

On a CPU the answer depends on the dtype and on whether oneDNN is on, which TensorFlow decides by
processor and does not publish. So each question is put to a tiny op, once.
"""

import functools

import tensorflow as tf


@functools.cache
def default_device() -> str:
    """`"GPU"` if TensorFlow has one, else `"CPU"`."""
    return "GPU" if tf.config.list_logical_devices("GPU") else "CPU"


def _in_scope() -> str:
    """The name in any `tf.device` around this code, or around the call of its `tf.function`."""
    return tf.__internal__.eager_context.get_device_name()


def present_device() -> str:
    """The kind of device on which ops run now, unless a graph says otherwise."""
    is_on_cpu = (
        default_device() == "CPU" or tf.DeviceSpec.from_string(_in_scope()).device_type == "CPU"
    )
    return "CPU" if is_on_cpu else "GPU"


def device_of(x: tf.Tensor) -> str:
    """The kind of device on which an op on `x` will run."""
    # An eager tensor's own place says nothing: ops follow the device scope, as a new op shows.
    if default_device() == "CPU":
        return "CPU"
    name = tf.identity(x).device or _in_scope()
    return tf.DeviceSpec.from_string(name).device_type or "GPU"


@functools.cache
def _differentiates(device: str, dtype: tf.DType, groups: int, dilation: int) -> bool:
    with tf.init_scope(), tf.device(device):
        x, kernel = tf.ones([1, 4, 4, 4], dtype), tf.ones([2, 2, 4 // groups, 4], dtype)
        window = {"strides": [1] * 4, "padding": "SAME", "dilations": [1, dilation, dilation, 1]}
        try:
            tf.raw_ops.Conv2DBackpropInput(
                input_sizes=x.shape, filter=kernel, out_backprop=x, **window
            )
            tf.raw_ops.Conv2DBackpropFilter(
                input=x, filter_sizes=kernel.shape, out_backprop=x, **window
            )
        except tf.errors.OpError:
            return False
    return True


def has_groups(x: tf.Tensor) -> bool:
    """Whether a grouped 2-D convolution of `x` has gradients."""
    return _differentiates(device_of(x), x.dtype, 2, 1)


def has_dilation(x: tf.Tensor) -> bool:
    """Whether a dilated 2-D convolution of `x` has gradients."""
    return _differentiates(device_of(x), x.dtype, 1, 2)


def working_dtype(x: tf.Tensor) -> tf.DType:
    """The dtype to convolve `x` in: TensorFlow's own half-precision CPU kernels are slow."""
    if x.dtype.size > 2 or device_of(x) != "CPU":
        return x.dtype
    # Only oneDNN differentiates groups, so this tells whether it serves bfloat16 here.
    return x.dtype if x.dtype == tf.bfloat16 and has_groups(x) else tf.float32
