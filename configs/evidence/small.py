"""A CNN with BatchNorm, and a regression on real-valued targets."""

from sklearn.datasets import load_diabetes
from torch import nn


def cnn(input_shape, num_classes):
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    channels, height, width = input_shape
    head = nn.Linear(32 * (height // 4) * (width // 4), num_classes)
    return nn.Sequential(*block(channels, 16), *block(16, 32), nn.Flatten(), head)


def diabetes(data_dir):
    """The data of Efron et al. (2004), from scikit-learn."""
    inputs, targets = load_diabetes(return_X_y=True)
    inputs = (inputs / inputs.std(axis=0)).astype("float32")
    return (inputs[:340], targets[:340]), (inputs[340:], targets[340:])
