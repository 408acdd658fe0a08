"""Steers the CUDA back end's choice of kernels, on the emulator or on a GPU."""

from contextlib import contextmanager
from unittest import mock

from ndnn._core import arrays as _arrays
from ndnn._core import replay


@contextmanager
def planned_for(processors):
    """Plan afresh, as for a GPU with that many multiprocessors. Yields a list that gathers each launch's RawKernel."""
    from ndnn._cuda.planners import PLANNERS
    from ndnn._cuda.runtime.device import CudaDevice
    from ndnn._cuda.runtime.launch import Launch

    device, kernels, call = CudaDevice(0, PLANNERS), [], Launch.__call__
    device.processors = processors

    def listed(launch, *arguments):
        kernels.append(launch._kernel)
        call(launch, *arguments)

    with (
        mock.patch.dict(_arrays._gpus_in_use, {0: device}),
        mock.patch.object(Launch, "__call__", listed),
    ):
        replay.forget()
        try:
            yield kernels
        finally:
            replay.forget()


@contextmanager
def winograd_wherever_it_applies():
    """For a convolution and for its weight's gradient, however small they are."""
    from ndnn._cuda.conv import winograd
    from ndnn._cuda.conv.weight_gradient import winograd as gradient

    def pays(device, shape):
        return winograd.applies(shape)

    with mock.patch.object(winograd, "pays", pays), mock.patch.object(gradient, "pays", pays):
        yield
