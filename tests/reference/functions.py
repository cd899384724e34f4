"""Elementary functions that several ops share."""

import math

import numpy as np


def sigmoid(x):
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def relu(x):
    return np.where(x > 0, x, 0)


def erf(x):
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def rms(x, eps):
    return np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
