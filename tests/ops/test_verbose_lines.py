"""The line that NDNN_VERBOSE prints for a plan."""

import pytest

from processes import python

ANNOUNCE = """
    import sys
    import numpy as np
    from ndnn._core.arrays import CPU
    from ndnn._core.epilogue import RELU
    from ndnn._core.geometry import Layout
    from ndnn._core.problems import PaddingMode
    from ndnn._core.verbose import announce
    from ndnn._ops.conv.filters import check_filters
    from ndnn._ops.conv.forward import describe_conv

    filters = check_filters("weight", (8, 3, 3, 5), 2, 1, 1, 1, PaddingMode.REFLECT)
    x = Layout(4, 3, (20, 30))
    problem, _ = describe_conv(x, np.dtype("float32"), filters, channels_last=False, epilogue=RELU, prepared=True)
    sys.stderr = sys.stdout
    announce(CPU, problem, "direct", 6)
"""
LINE = (
    "ndnn: conv float32 batch=4 in_channels=3 out_channels=8 groups=1 size=20x30 out=10x14 kernel=3x5 stride=2x2 "
    "padding=(1,1)x(1,1) relu prepared padding_mode=reflect on cpu: direct, 6 tasks"
)


@pytest.mark.parametrize(("setting", "printed"), [("1", LINE), ("0", ""), ("", "")])
def test_a_line_has_the_operator_shapes_device_method_and_tasks(setting, printed):
    assert python(ANNOUNCE, NDNN_VERBOSE=setting) == printed
