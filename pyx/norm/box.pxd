# What the loops over data share. They see a box in one of two ways.
#
# As planes, every lane holds the same channel, whose terms are broadcast. As columns, a row is all of the box's
# channels, and each lane takes its terms from a table. Columns suit channels that come last, or short planes.
from common.activation cimport Activation
from common.storage cimport Storage
from common.vector cimport real

cdef enum:
    UNROLL = 4  # vectors side by side, so that no sum waits for its own last step

cdef struct NormArrays:
    const char* x
    const char* residual  # or NULL
    char* y
    Storage storage
    Activation activation
    bint rectifies

cdef struct NormBox:  # of one sample: `rows` by `channels` by `length` contiguous elements
    Py_ssize_t start, rows, channels, length
    Py_ssize_t row_step, channel_step

cdef struct NormTable:  # an entry for each channel or column, with room for a vector more
    real* shift  # the result is (x - shift) * gain + bias
    real* gain
    real* bias
    double* sum  # of x - shift
    double* squares
