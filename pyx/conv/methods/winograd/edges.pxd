# Winograd's tiles overhang a result whose size is no multiple of theirs. The point at 0 counts only in a tile's first
# output, and the point at infinity only in its last. So a tile that lacks one of those outputs can skip that point.
# Where the tiles have two or more outputs to spare, they start one early, and then both ends gain. With tiles of 4,
#
#     outputs  . 0 1 2 | 3 4 5 6 | 7 8 9 .
#     points   5         6         5          16 for 10 outputs, where whole tiles would take 18.
#
# A skipped point leaves stale values in scratch, which reach only outputs that are never emitted.
# This gains 9 to 19% on the small planes of a ResNet.
from common.integers cimport Range
from common.scratch cimport reserve
from common.vector cimport out_of_line
from conv.box cimport rows_of
from conv.plan cimport ConvBox, Plan
from conv.problem cimport BATCH, DEPTH, HEIGHT, WIDTH
from conv.scheme cimport AxisScheme, Scheme, box_rows

cdef enum:  # the kinds of point
    BETWEEN_ENDS
    AT_ZERO
    AT_INFINITY
    KINDS

cdef struct Rows:  # some of the rows of a box's product
    const Py_ssize_t* operand_at
    const Py_ssize_t* result_at
    Py_ssize_t count

cdef struct NeededRows:  # in scratch, and followed by the lists themselves
    Rows[KINDS][KINDS] by_kind  # of point, down and across
    Py_ssize_t result_stride  # that the lists are for, or 0 if there are none for this box


cdef inline double needed_share_along(const AxisScheme* axis) noexcept nogil:
    cdef double at_zero = axis.pieces * axis.window.stride, skipped = 0
    if axis.lead:
        skipped += at_zero
    if axis.ends_short:
        skipped += axis.slots - (axis.points - 1) * at_zero
    return 1 - skipped / axis.slots / axis.units


cdef inline double needed_share(const Scheme* scheme) noexcept nogil:
    """Of the multiplications that whole tiles would take."""
    return needed_share_along(&scheme.axes[HEIGHT]) * needed_share_along(&scheme.axes[WIDTH])


cdef inline Py_ssize_t reserve_needed_rows(Plan* plan) noexcept nogil:
    cdef Py_ssize_t lists = 2
    cdef int a
    for a in range(HEIGHT, WIDTH + 1):
        if plan.scheme.axes[a].points > 1:
            lists *= KINDS
    return reserve(&plan.scratch, sizeof(NeededRows) + lists * box_rows(&plan.scheme) * sizeof(Py_ssize_t))


cdef inline Range needed_range(const Plan* plan, const ConvBox* box, int a, int kind) noexcept nogil:
    cdef const AxisScheme* axis = &plan.scheme.axes[a]
    cdef Range rows = Range(start=0, stop=box.units[a] * axis.unit_rows)
    if kind == AT_ZERO and box.first[a] < 0:
        rows.start += axis.unit_rows
    if kind == AT_INFINITY and axis.ends_short and box.first[a] + box.count[a] == axis.window.out:
        rows.stop -= axis.unit_rows
    return rows


cdef inline out_of_line list_needed_rows(const Plan* plan, const ConvBox* box, Py_ssize_t stride, NeededRows* needed,
                                         char* scratch) noexcept nogil:
    """List the rows that each kind of point needs, for a result whose rows are `stride` apart."""
    cdef Py_ssize_t height = box.units[HEIGHT] * plan.scheme.axes[HEIGHT].unit_rows
    cdef Py_ssize_t width = box.units[WIDTH] * plan.scheme.axes[WIDTH].unit_rows
    cdef Py_ssize_t plane, y, x, row, count, planes = box.count[BATCH] * box.count[DEPTH]
    cdef const Py_ssize_t* row_at = rows_of(plan, scratch)
    cdef Py_ssize_t* room = <Py_ssize_t*>(needed + 1)
    cdef Range down, across
    cdef int i, j
    needed.result_stride = stride
    for i in range(KINDS):
        for j in range(KINDS):
            down, across = needed_range(plan, box, HEIGHT, i), needed_range(plan, box, WIDTH, j)
            if i != BETWEEN_ENDS and down.stop - down.start == height:
                needed.by_kind[i][j] = needed.by_kind[BETWEEN_ENDS][j]
                continue
            if j != BETWEEN_ENDS and across.stop - across.start == width:
                needed.by_kind[i][j] = needed.by_kind[i][BETWEEN_ENDS]
                continue
            count = planes * (down.stop - down.start) * (across.stop - across.start)
            needed.by_kind[i][j] = Rows(operand_at=room, result_at=room + count, count=count)
            for plane in range(planes):
                for y in range(down.start, down.stop):
                    for x in range(across.start, across.stop):
                        row = (plane * height + y) * width + x
                        room[0], room[count] = row_at[row], row * stride
                        room += 1
            room += count


cdef inline int kind_of(Py_ssize_t point, Py_ssize_t points) noexcept nogil:
    return AT_ZERO if point == 0 else AT_INFINITY if point == points - 1 else BETWEEN_ENDS


cdef inline const Rows* needed_rows(const Plan* plan, const NeededRows* needed, int point) noexcept nogil:
    cdef int across = plan.scheme.axes[WIDTH].points
    cdef int down = plan.scheme.axes[HEIGHT].points
    return &needed.by_kind[kind_of(point // across, down)][kind_of(point % across, across)]
