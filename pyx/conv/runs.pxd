# Lists the pixels that a row of the product sums over, as the engine's runs.
from libc.math cimport sqrt

from common.integers cimport even_part
from common.vector cimport out_of_line
from conv.plan cimport Plan, new_table
from conv.problem cimport tap_count
from conv.scheme cimport tap_pixel
from product.engine cimport Run

cdef struct RunList:
    Run* runs
    Py_ssize_t count
    Py_ssize_t chunk  # cells, at whose multiples a run must end
    Py_ssize_t in_chunk  # the cells that the last chunk has so far


cdef inline Py_ssize_t fit_chunk(Py_ssize_t depth, Py_ssize_t longest, Py_ssize_t unit) noexcept nogil:
    """A chunk that divides `depth` evenly. A huge sum takes longer ones, as adding many chunks also rounds."""
    return even_part(depth, max(longest, <Py_ssize_t>sqrt(depth)), unit)


cdef inline Py_ssize_t most_runs(Py_ssize_t pixels, Py_ssize_t pixel_length, Py_ssize_t chunk) noexcept nogil:
    return pixels + pixels * pixel_length // chunk


cdef inline int start_runs(RunList* listed, list tables, Py_ssize_t pixels, Py_ssize_t pixel_length,
                           Py_ssize_t chunk) except -1:
    """With room for so many pixels."""
    cdef Py_ssize_t most = most_runs(pixels, pixel_length, chunk)
    listed[0] = RunList(runs=<Run*>new_table(tables, most * sizeof(Run)), count=0, chunk=chunk, in_chunk=0)
    return 0


cdef inline void start_sum(RunList* listed) noexcept nogil:
    """What follows starts a chunk of its own."""
    listed.in_chunk = 0


cdef inline out_of_line add_run(RunList* listed, Py_ssize_t start, Py_ssize_t length) noexcept nogil:
    """It is joined to the last run if they touch, and cut at the end of each chunk."""
    cdef Run* last = listed.runs + listed.count - 1
    cdef Py_ssize_t taken
    while length:
        taken = min(length, listed.chunk - listed.in_chunk)
        if listed.in_chunk and last.start + last.length == start:
            last.length += taken
        else:
            last += 1
            last[0] = Run(start=start, length=taken)
            listed.count += 1
        start += taken
        length -= taken
        listed.in_chunk = (listed.in_chunk + taken) % listed.chunk


cdef inline const Run* window_runs(const Plan* plan, list tables, Py_ssize_t pixel_stride, Py_ssize_t pixel_length,
                                   Py_ssize_t chunk) except NULL:
    """The runs of a window in the staged box, tap by tap."""
    cdef Py_ssize_t tap, taps = tap_count(&plan.problem)
    cdef RunList listed
    start_runs(&listed, tables, taps, pixel_length, chunk)
    for tap in range(taps):
        add_run(&listed, tap_pixel(&plan.scheme, tap) * pixel_stride, pixel_length)
    return listed.runs
