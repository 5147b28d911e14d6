"""Stock models with weights that none of our layers could hold, and data that they can learn."""

import keras
import numpy as np

from tests.helpers import images, normal

stock, ops = keras.layers, keras.ops
register = keras.saving.register_keras_serializable("tests")


@register
class Block(stock.Layer):
    def build(self, shape):
        self.conv = stock.Conv2D(shape[-1], 3, padding="same")
        self.norm = stock.BatchNormalization(momentum=0.5)
        self.conv.build(shape)
        self.norm.build(shape)
        self.gain = self.add_weight(shape=(shape[-1],), initializer="ones")

    def call(self, x):
        return ops.relu(x + self.gain * self.norm(self.conv(x)))


@register
class ResNet(keras.Model):
    def __init__(self, activation=None, **kwargs):
        super().__init__(**kwargs)
        self.head = stock.Dense(3, activation)
        self.stem, self.blocks = stock.Conv2D(4, 3), [Block(), Block()]

    def call(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(ops.mean(x, (1, 2)))

    def get_config(self):
        return {"name": self.name, "activation": self.head.get_config()["activation"]}


def resnet(activation=None):
    model = ResNet(activation)
    model(normal(1, 6, 6, 2))
    return model


def attention():
    inputs = keras.Input((6, 6, 2))
    x = stock.Reshape((4, 4))(stock.Conv2D(4, 3, strides=3)(inputs))
    x = stock.LayerNormalization()(x + stock.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(inputs, stock.EinsumDense("abc,bcd->ad", 3, bias_axes="d")(x))


def conv_lstm():
    layers = [stock.ConvLSTM1D(4, 3), stock.GroupNormalization(1), stock.Flatten(), stock.Dense(3)]
    return keras.Sequential([keras.Input((6, 6, 2)), *layers])


def text():
    layers = [stock.Embedding(4, 4), stock.LSTM(4)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *layers, stock.Dense(3)])


def data(build, n=24):
    """Three classes, told by the brightness of an image or by the first token."""
    x, y = images(n)
    if build is text:
        x = np.int32([[label + 1, 1 + i % 2, 2, 0, 0] for i, label in enumerate(y)])
    return x, y


ALL = [resnet, attention, conv_lstm, text]
