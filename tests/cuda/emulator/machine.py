"""Devices, streams and events. Work is done when it is launched, but an event passes only after a `synchronize`."""

import threading
from types import MappingProxyType
from typing import NamedTuple

DEVICES = 2


class EmulatorError(Exception):
    """Something that a GPU would refuse, or get wrong."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status


class Settings(NamedTuple):
    reverse: bool
    run: bool


settings = Settings(False, True)


class Event:
    def __init__(self, *, disable_timing):
        self.stream = self.recorded_after = None

    @property
    def done(self):
        return self.stream.synchronisations > self.recorded_after


class Stream:
    def __init__(self, *, non_blocking=False):
        self.synchronisations = 0

    def __enter__(self):
        self._outer, current.stream = current.stream, self
        return self

    def __exit__(self, *error):
        current.stream = self._outer

    def record(self, event):
        event.stream, event.recorded_after = self, self.synchronisations
        return event

    def synchronize(self):
        self.synchronisations += 1


class _Current(threading.local):
    device, outer_devices, stream = 0, (), Stream()


current = _Current()


class Device:
    attributes = MappingProxyType({"MultiProcessorCount": 2})  # so that small inputs count as large
    compute_capability = "90"

    def __init__(self, index):
        self.id = index

    def __enter__(self):
        current.device, current.outer_devices = self.id, (current.device, current.outer_devices)
        return self

    def __exit__(self, *error):
        current.device, current.outer_devices = current.outer_devices


def check_current(device):
    if device != current.device:
        raise EmulatorError(f"an array of device {device} is used while device {current.device} is current")
