"""Test data in either layout."""

import numpy as np


def laid_out(array, data_format):
    """A contiguous array in that format, from one with a batch and then channels."""
    return np.ascontiguousarray(np.moveaxis(array, 1, data_format.index("C")))
