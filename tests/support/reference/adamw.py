"""A step of AdamW, as PyTorch's documentation states it."""

import numpy as np

from .common import wide

__all__ = ["adamw_step"]


def adamw_step(parameter, gradient, mean, var, *, step, rate, betas=(0.9, 0.999), epsilon=1e-8, weight_decay=0.0):
    """It changes nothing, and gives the new parameter, mean and var."""
    mean = betas[0] * wide(mean) + (1 - betas[0]) * wide(gradient)
    var = betas[1] * wide(var) + (1 - betas[1]) * wide(gradient) ** 2
    direction = mean / (1 - betas[0] ** step) / (np.sqrt(var / (1 - betas[1] ** step)) + epsilon)
    return wide(parameter) * (1 - rate * weight_decay) - rate * direction, mean, var
