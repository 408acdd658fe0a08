# Long sums, and those of float16 that are scattered, gather in a dense box of float64 totals in scratch.
from common.loops cimport Loop, Offsets, start_nest, step_nest
from common.regions cimport Regions, take_region
from common.storage cimport NATIVE, store
from common.vector cimport LANES, out_of_line, real, v_load
from common.view cimport DIMS, View, dense_view, find_loops, plain_buffer, size_of


cdef inline double* take_totals(Regions* regions, const Py_ssize_t* box) noexcept nogil:
    """`emit_totals` reads LANES of them at a time."""
    return <double*>take_region(regions, (size_of(box) + LANES) * sizeof(double))


cdef inline out_of_line emit_totals(const double* totals, const View* target) noexcept nogil:
    """Round them into `target`."""
    cdef View source = dense_view(plain_buffer(totals, NATIVE), target.shape)  # only its strides are used
    cdef Loop[DIMS] loops
    cdef Py_ssize_t[DIMS] counters
    cdef int outer_depth = find_loops(loops, &source, target, 0, DIMS) - 1
    cdef Offsets at = start_nest(counters, outer_depth)
    cdef Py_ssize_t i, lane, run = loops[0].count
    cdef real[LANES] rounded
    while True:
        for i from 0 <= i < run by LANES:
            for lane in range(LANES):
                rounded[lane] = totals[at.source + i + lane]
            store(target.data.values, at.target + i, v_load(rounded), run - i, target.data.storage)
        if not step_nest(loops + 1, counters, outer_depth, &at):
            return
