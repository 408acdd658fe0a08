"""A little of everything, for tests of streams and devices."""

import numpy as np

import ndnn


def unit(rng, in_channels, out_channels, kernel=3, stride=1):
    weight = rng.standard_normal((out_channels, in_channels, kernel, kernel)) / (kernel * in_channels**0.5)
    scale, var = rng.uniform(0.5, 1.5, (2, out_channels))
    bias, mean = rng.uniform(-0.1, 0.1, (2, out_channels))
    return ndnn.ConvBN(weight, scale=scale, bias=bias, mean=mean, var=var, stride=stride, padding=kernel // 2)


class Chain:
    """From (N, 8, H, W) to (N, 600), through prepared layers, functions and parameters given as lists."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.block = ndnn.ResNetBasicBlock(unit(rng, 8, 16), unit(rng, 16, 16), unit(rng, 8, 16, 1))
        self.head = ndnn.FC(rng.standard_normal((64, 600)), rng.standard_normal(600), in_num_col_dims=1)
        self.scale = rng.uniform(0.5, 1.5, 16).tolist()

    def __call__(self, x):
        x = ndnn.instance_norm(self.block(x[..., ::-1]), self.scale)
        return self.head(ndnn.adaptive_avg_pool(ndnn.max_pool(x, 2), 2))


def images(size=8):
    return np.random.default_rng(1).standard_normal((2, 8, size, size), np.float32)
