"""Networks to start from: ordinary Keras models that end in raw outputs, such as logits.

A shape is that of one example, with its channels last. It sets the depth of a convolutional
network, which then takes inputs of any spatial size.
"""

from bayesconv.network.architectures import convnet, mlp, unet

__all__ = ["convnet", "mlp", "unet"]
