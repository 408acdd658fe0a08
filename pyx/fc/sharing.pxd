# Suits fc's boxes to the number of threads. A box of fewer rows or columns changes no sum.
from common.integers cimport ceil_div, round_up
from common.tasks cimport LEAST_SPEED_UP, PLENTY_OF_TASKS
from product.registers cimport TILE_ROWS

cdef struct Size:
    Py_ssize_t rows, columns

cdef struct Sharing:
    Size result
    Py_ssize_t parts
    Py_ssize_t column_unit
    Size overhead  # getting at the weights costs a task as much as so many more rows, and getting at x so many columns


cdef inline Py_ssize_t task_count(const Sharing* s, Size box) noexcept nogil:
    return s.parts * ceil_div(s.result.rows, box.rows) * ceil_div(s.result.columns, box.columns)


cdef inline double time_on(const Sharing* s, Size box, int threads) noexcept nogil:
    cdef double task = <double>(box.rows + s.overhead.rows) * (box.columns + s.overhead.columns)
    return ceil_div(task_count(s, box), threads) * task


cdef inline Size box_for_threads(const Sharing* s, Size planned, int threads) noexcept nogil:
    """The box, no larger than the planned one, with which the last thread ends soonest."""
    cdef Size box, best = planned
    cdef double least = time_on(s, planned, threads) / LEAST_SPEED_UP
    box.columns = planned.columns
    while box.columns > 0:
        box.rows = planned.rows
        while box.rows > 0 and task_count(s, box) < PLENTY_OF_TASKS * threads:
            if time_on(s, box, threads) < least:
                best, least = box, time_on(s, box, threads)
            box.rows = round_up(box.rows, TILE_ROWS) - TILE_ROWS
        box.columns -= s.column_unit
    return best
