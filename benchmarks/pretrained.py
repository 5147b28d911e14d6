"""timm's `resnet18.a1_in1k` (Wightman et al. 2021, Apache-2.0) as a stock Keras model."""

import keras
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

SIZE = 48
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def inputs(grey):
    """Grey images between 0 and 1, as the network takes them."""
    return (np.asarray(tf.image.resize(grey, (SIZE, SIZE))) - MEAN) / DEVIATION


def resnet18(classes, size=SIZE, takes_pixels=False):
    """A new head on the pretrained trunk, of which only the last block's convolutions train."""
    saved = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def convolve(x, conv_name, norm_name, stride=1):
        kernel = saved[f"{conv_name}.weight"].transpose(2, 3, 1, 0)
        width, tuned = len(kernel), conv_name.startswith("layer4.1")
        conv = keras.layers.Conv2D(kernel.shape[-1], width, stride, use_bias=False, trainable=tuned)
        norm = keras.layers.BatchNormalization(epsilon=1e-5, trainable=False)
        # PyTorch pads both sides alike, which Keras's "same" does not at a stride of 2.
        x = norm(conv(keras.layers.ZeroPadding2D(width // 2)(x)))
        conv.set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        norm.set_weights([saved[f"{norm_name}.{part}"] for part in parts])
        return x

    image = keras.Input((size, size, 3))
    x = (
        keras.layers.Rescaling(1 / 255 / DEVIATION, -MEAN / DEVIATION)(image)
        if takes_pixels
        else image
    )
    x = keras.layers.ReLU()(convolve(x, "conv1", "bn1", 2))
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in saved
        y = keras.layers.ReLU()(convolve(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        if shrinks:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = keras.layers.ReLU()(x + convolve(y, f"{block}.conv2", f"{block}.bn2"))
    return keras.Model(image, keras.layers.Dense(classes)(keras.layers.GlobalAveragePooling2D()(x)))
