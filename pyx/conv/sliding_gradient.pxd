# The gradient of a depthwise weight or of small groups, by the forward pass's own boxes and sliding tiles. A tile
# holds its gradients in registers, and adds to the sum of each tap. In the job, `y` is dy, and `packed` has the sums: a
# weight of zeros for each of a group's boxes, packed as the method packs it.
#
# A ragged tile's missing gradients are 0, and meet inputs that may lie in no window. So a result that is not finite
# must be computed again some other way.
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, fill_lines
from common.storage cimport NATIVE, Storage, load
from common.tasks cimport Worker
from common.vector cimport (CACHE_LINE, LANES, likely, opaque_index, out_of_line, real, v_all, v_fma, v_load, v_once,
                            v_sum, vec)
from conv.box cimport list_rows, locate_box, source_of
from conv.depthwise cimport (SHARING_TAPS, Depthwise, Sliding, TapGroup, fetch_tile_below, for_each_tile, sliding_down,
                             weight_column)
from conv.plan cimport Box, ConvJob, ConvPlan, Filters, box_length, placed_pixel, y_pixels
from conv.scheme cimport AXES, BATCH, DEPTH, DEPTHWISE, HEIGHT, WIDTH
from conv.stage cimport stage
from product.tile cimport PANEL, WIDEST, add_rows, clear_sums, store_sums


cdef inline void add_to_taps(const Sliding* s, const TapGroup* group, const vec* dy, Py_ssize_t at, real* sums,
                             int taps, bint planar) noexcept nogil:
    """The transpose of `add_taps`."""
    cdef vec[SHARING_TAPS] totals
    cdef vec value
    cdef int pixel, tap
    at += group.x_at
    sums += group.weight_at * (LANES if planar else 1)
    clear_sums(totals, taps)
    for pixel in range(WIDEST + taps - 1):
        if planar or likely(group.inside >> pixel & 1):
            value = v_once(v_load(<const real*>s.x + at))
            for tap in range(taps):
                if 0 <= pixel - tap < WIDEST:
                    totals[tap] = v_fma(value, dy[pixel - tap], totals[tap])
        at = opaque_index(at + s.x_step)
    add_rows(totals, taps, 1, sums, s.weight_step)
    store_sums(totals, taps, 1, sums, s.weight_step)


cdef inline void add_tile(const Sliding* s, const vec* dy, Py_ssize_t at, real* sums, bint planar) noexcept nogil:
    cdef const TapGroup* group = s.groups
    while group < s.groups_end:
        if likely(group.taps == 3):
            add_to_taps(s, group, dy, at, sums, 3, planar)
        elif group.taps == 5:
            add_to_taps(s, group, dy, at, sums, 5, planar)
        elif group.taps == 4:
            add_to_taps(s, group, dy, at, sums, 4, planar)
        elif group.taps == 2:
            add_to_taps(s, group, dy, at, sums, 2, planar)
        else:
            add_to_taps(s, group, dy, at, sums, 1, planar)
        group += 1


cdef inline void load_tile(vec* dy, const void* array, Py_ssize_t at, Py_ssize_t step, Py_ssize_t outputs,
                           Py_ssize_t count) noexcept nogil:
    cdef int i
    for i in range(WIDEST):
        dy[i] = load(array, at, count, NATIVE) if likely(i < outputs) else v_all(0)
        at = opaque_index(at + step)


cdef inline out_of_line add_channels(const Depthwise* tile, const Epilogue* e, const real* sums, Py_ssize_t taps,
                                     Py_ssize_t channels, Storage storage) noexcept nogil:
    """A `TileRoutine`, for whole vectors of the compute type."""
    cdef Depthwise d = tile[0]  # a copy can stay in registers, as no store can reach it
    cdef vec[WIDEST] dy
    cdef size_t channel
    for channel from 0 <= channel < <size_t>channels by LANES:
        if d.fetches and channel * sizeof(real) % CACHE_LINE == 0:
            fetch_tile_below(&d, channel, NATIVE)
        load_tile(dy, d.y, d.y_at + channel, d.y_step, d.outputs, LANES)
        add_tile(&d.sliding, dy, channel, <real*>weight_column(sums, taps, channel), False)


cdef inline void add_planes(const ConvJob* job, const Box* box, char* scratch) noexcept nogil:
    """Each tap's sum is a vector until its channel ends."""
    cdef const ConvPlan* plan = job.plan
    cdef const Filters* f = &plan.filters
    cdef const Py_ssize_t* vector_at
    cdef real* sums = <real*>(scratch + plan.scratch.sums)
    cdef Sliding s = sliding_down(job, box, LANES)
    cdef vec[WIDEST] dy
    cdef Py_ssize_t channel, n, z, y, x, at, tap, taps = plan.panel_depth
    for channel in range(box.group * f.outputs, (box.group + box.groups) * f.outputs):
        s.x = box.staged + (channel // f.outputs - box.group) * f.channels * plan.plane_stride
        vector_at = <const Py_ssize_t*>(scratch + plan.scratch.row_at)
        fill_lines(sums, 0, 1, taps * LANES, 0)
        for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
            for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
                for y from 0 <= y < box.count[HEIGHT] by WIDEST:
                    at = placed_pixel(plan, z, box.first[HEIGHT] + y, box.first[WIDTH])
                    at += (n * plan.y_channels + channel) * y_pixels(plan)
                    for x from 0 <= x < box.count[WIDTH] by LANES:
                        load_tile(dy, job.y, at + x, plan.placements[WIDTH].size, box.count[HEIGHT] - y,
                                  box.count[WIDTH] - x)
                        add_tile(&s, dy, vector_at[0], sums, True)
                        vector_at += 1
        for tap in range(taps):
            (<real*>job.packed)[channel * taps + tap] = v_sum(v_load(sums + tap * LANES))


cdef inline out_of_line sliding_gradient_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef ConvJob job = (<const ConvJob*>context)[0]
    cdef const ConvPlan* plan = job.plan
    cdef real* staged = <real*>(worker.scratch + plan.scratch.staged)
    cdef Py_ssize_t a, length, part = 0
    cdef Box box
    locate_box(plan, index, &box)
    for a in range(AXES):
        length = box_length(&plan.axes[a])
        part = part * ceil_div(plan.axes[a].window.out, length) + box.first[a] // length
    job.packed += part * round_up(plan.y_channels, PANEL if plan.method == DEPTHWISE else 1) * plan.panel_depth
    if plan.method == DEPTHWISE:
        for_each_tile(&job, &box, add_channels, worker.scratch)
        return
    if worker.memo < 0:
        fill_lines(staged, 0, 1, plan.padded_once, 0)
    worker.memo, box.staged = 0, staged
    list_rows(plan, &box, <Py_ssize_t*>(worker.scratch + plan.scratch.row_at))
    stage(source_of(&job, &box), &box, staged)
    add_planes(&job, &box, worker.scratch)
