"""The fully connected layer."""

import numpy as np

from .activation import epilogue
from .common import wide


def fc(x, weight, bias=None, *, activation=None, residual=None, in_num_col_dims=None, padding_weights=False):
    weight = np.asarray(weight)[:-4, :-4] if padding_weights else weight
    kept = x.shape[: -1 if in_num_col_dims is None else in_num_col_dims]
    y = wide(x).reshape(*kept, len(weight)) @ wide(weight, x.dtype)
    return epilogue(y + wide(bias, default=0).ravel(), x, activation, residual)
