"""Keras layers with a distribution over their weights.

Each takes the arguments of its Keras namesake, and those that `LinearLayer` describes.
"""

from bayesconv.layers.convolution import Conv1D, Conv2D, Conv3D
from bayesconv.layers.dense import Dense
from bayesconv.layers.depthwise import (
    DepthwiseConv1D,
    DepthwiseConv2D,
    SeparableConv1D,
    SeparableConv2D,
)
from bayesconv.layers.normalization import BatchNormalization
from bayesconv.layers.transposed import Conv1DTranspose, Conv2DTranspose, Conv3DTranspose

__all__ = [
    "BatchNormalization",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dense",
    "DepthwiseConv1D",
    "DepthwiseConv2D",
    "SeparableConv1D",
    "SeparableConv2D",
]
