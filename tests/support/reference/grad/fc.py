"""The gradients of the fully connected layer."""

import math

import numpy as np

from ..common import wide
from ..fc import fc as forward
from .activation import before_activation
from .common import record

__all__ = ["fc"]


def fc(
    dy, x, weight, bias=None, *, activation=None, residual=None, in_num_col_dims=None, padding_weights=False, wrt=None
):
    options = {"residual": residual, "in_num_col_dims": in_num_col_dims, "padding_weights": padding_weights}
    dz = before_activation(dy, activation, forward(x, weight, bias, **options))
    matrix = wide(np.asarray(weight)[:-4, :-4] if padding_weights else weight, x.dtype)
    rows = dz.reshape(math.prod(dz.shape[:-1]), dz.shape[-1])
    return record(
        wrt,
        {"x": x, "weight": weight, "bias": bias, "residual": residual},
        x=(rows @ matrix.T).reshape(x.shape),
        weight=np.pad(wide(x).reshape(len(rows), len(matrix)).T @ rows, (0, 4 * padding_weights)),
        bias=None if bias is None else rows.sum(0).reshape(np.shape(bias)),
        residual=dz,
    )
