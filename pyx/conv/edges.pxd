# Winograd's tiles overhang a result whose size is no multiple of theirs. The point at 0 counts only in a tile's first
# output, and the point at infinity only in its last. So a tile that lacks one of those outputs can skip that point.
# Where the tiles have two or more outputs to spare, they start one early, and then both ends gain. With tiles of 4,
#
#     outputs  . 0 1 2 | 3 4 5 6 | 7 8 9 .
#     points   5         6         5          16 for 10 outputs, where whole tiles would take 18.
#
# A skipped point leaves stale values in scratch, which reach only outputs that are never emitted.
from common.vector cimport out_of_line
from conv.plan cimport Box, ConvPlan, Range, Rows
from conv.scheme cimport BATCH, DEPTH, HEIGHT, WIDTH, AxisScheme

cdef enum:  # the kinds of point
    BETWEEN_ENDS
    AT_ZERO
    AT_INFINITY


cdef inline Range needed_range(const ConvPlan* plan, const Box* box, int a, int kind) noexcept nogil:
    cdef const AxisScheme* axis = &plan.axes[a]
    cdef bint skips_first = kind == AT_ZERO and box.first[a] < 0
    cdef bint skips_last = kind == AT_INFINITY and axis.ends_short and box.first[a] + box.count[a] == axis.window.out
    return Range(start=skips_first * axis.unit_rows, stop=(box.units[a] - skips_last) * axis.unit_rows)


cdef inline out_of_line list_needed_rows(const ConvPlan* plan, Box* box, const Py_ssize_t* row_at, Py_ssize_t stride,
                                         Py_ssize_t* room) noexcept nogil:
    """List the rows that each kind of point needs, for a result whose rows are `stride` apart."""
    cdef Py_ssize_t height = box.units[HEIGHT] * plan.axes[HEIGHT].unit_rows
    cdef Py_ssize_t width = box.units[WIDTH] * plan.axes[WIDTH].unit_rows
    cdef Py_ssize_t plane, y, x, row, count, planes = box.count[BATCH] * box.count[DEPTH]
    cdef Range down, across
    cdef int i, j
    box.listed_stride = stride
    for i in range(3):
        for j in range(3):
            down, across = needed_range(plan, box, HEIGHT, i), needed_range(plan, box, WIDTH, j)
            if i != BETWEEN_ENDS and down.stop - down.start == height:
                box.needed[i][j] = box.needed[BETWEEN_ENDS][j]
                continue
            if j != BETWEEN_ENDS and across.stop - across.start == width:
                box.needed[i][j] = box.needed[i][BETWEEN_ENDS]
                continue
            count = planes * (down.stop - down.start) * (across.stop - across.start)
            box.needed[i][j] = Rows(operand_at=room, result_at=room + count, count=count)
            for plane in range(planes):
                for y in range(down.start, down.stop):
                    for x in range(across.start, across.stop):
                        row = (plane * height + y) * width + x
                        room[0], room[count] = row_at[row], row * stride
                        room += 1
            room += count


cdef inline int kind_of(Py_ssize_t point, Py_ssize_t points) noexcept nogil:
    return AT_ZERO if point == 0 else AT_INFINITY if point == points - 1 else BETWEEN_ENDS


cdef inline const Rows* needed_rows(const ConvPlan* plan, const Box* box, int point) noexcept nogil:
    cdef int across = plan.axes[WIDTH].points
    return &box.needed[kind_of(point // across, plan.axes[HEIGHT].points)][kind_of(point % across, across)]
