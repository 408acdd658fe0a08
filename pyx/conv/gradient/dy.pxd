# Stages a box of dy, with zeros for the outputs that a ragged box lacks.
from common.axis cimport ZEROS, Axis
from common.vector cimport out_of_line, real
from conv.gradient.method cimport GradientJob
from conv.plan cimport ConvBox
from conv.problem cimport AXES, Problem
from conv.scheme cimport AxisScheme, axis_scheme, resize_box
from conv.stage cimport Source, stage


cdef inline out_of_line stage_dy(const GradientJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t channels,
                                 Py_ssize_t pixel, Py_ssize_t plane_stride, real* staged) noexcept nogil:
    """It is staged as the input of a convolution with one tap. `pixel` and `plane_stride` are as in `Source`."""
    cdef const Problem* problem = &job.plan.problem
    cdef AxisScheme[AXES] axes
    cdef Py_ssize_t a, out, pitch = 1
    for a in reversed(range(AXES)):
        out = problem.windows[a].out
        axes[a] = axis_scheme(Axis(size=out, out=out, kernel=1, stride=1, dilation=1, before=0, after=0), 1)
        resize_box(&axes[a], box.padded[a])
        axes[a].pitch = pitch
        pitch *= box.padded[a]
    stage(Source(axes=&axes[0], array=job.dy, storage=problem.storage, channels_last=problem.y_channels_last,
                 all_channels=problem.y_channels, first_channel=first, channels=channels, padding_mode=ZEROS,
                 pixel=pixel, plane_stride=plane_stride, is_clear=False), box, staged)
