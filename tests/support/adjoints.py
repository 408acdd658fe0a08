"""Chooses the way to a convolution's adjoint, on any device."""

from contextlib import contextmanager
from unittest import mock

from ndnn._core.options import forget_plans
from ndnn._ops.conv import adjoint


@contextmanager
def adjoints_by(scatters):
    def prefers_scatter(device, conv):
        return scatters and conv.batch > 0 and all(axis.size for axis in conv.axes)

    forget_plans()
    try:
        with mock.patch.object(adjoint, "prefers_scatter", prefers_scatter):
            yield
    finally:
        forget_plans()
