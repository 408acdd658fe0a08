# The adjoint of a convolution by one product and a scatter (col2im). It costs what the forward pass does.
#
# A pixel of dy times the weight, read as (outputs, channels * taps), gives what that pixel adds to its whole window.
# A task takes a box of dx, and adds the windows of all the pixels that touch it to a plane for each channel. The
# product goes a block at a time, so it stays in cache. The box is then emitted as a convolution's is.
from libc.string cimport memset

from common.axis cimport Axis, span
from common.integers cimport Range, ceil_div, even_part, round_up
from common.move cimport fill_lines, move_in, plain_move
from common.scratch cimport odd_lines, reserve
from common.storage cimport element, load
from common.tasks cimport Worker
from common.vector cimport (LANES, add_to_doubles, i_all, i_count, i_greater, ivec, out_of_line, real, v_all, v_bits,
                            v_from_bits, v_load, v_store, vec)
from conv.box cimport locate_box, start_plan
from conv.cost cimport FMAS_IN_A_CYCLE, Setting
from conv.emit cimport emit, prepare_emitting, sums_plane
from conv.plan cimport ConvBox, ConvJob, Plan, reserve_reals
from conv.problem cimport (AXES, BATCH, DEPTH, HEIGHT, WIDTH, Placement, Problem, filter_size, input_at,
                           outputs_in_plane, tap_count, weight_size, y_pixels)
from conv.runs cimport fit_chunk
from conv.scheme cimport Scheme, axis_scheme, box_pixels, boxes_in_group, plain_scheme, resize_box
from product.engine cimport CHUNK, Format, Product, Run, Unpacked, cell, new_product, packed_cells, panels_at
from product.pack cimport from_rows

cdef enum:
    MOST_SUMS = 65536  # in a box: half of a core's own cache
    MOST_HUGE_SUMS = 512 * 1024  # in a box that must be so large to hold a few windows
    WINDOWS_IN_A_BOX = 4  # along an axis that is cut. Both boxes multiply a window that crosses the cut.
    WANTED_ROWS = 48  # in a box's product, to repay packing the weight for it
    # A block of the product. A shallow one costs little to pack for, so it is short and stays in the nearest cache.
    LEAST_BLOCK_ROWS = 32
    MOST_BLOCK_ROWS = 192
    BLOCK_COLUMNS = 256
    BLOCK_STRIDE = BLOCK_COLUMNS + LANES  # which spreads the rows over the sets of the cache
    MOST_STAGED = 256 * 1024  # elements of dy in a block

cdef struct ScatterPlan:
    Problem conv  # whose adjoint this is
    Plan result  # dx as the result of a depthwise convolution with one tap, so that it has boxes and can be emitted
    bint threaded
    bint has_totals  # whether so many windows overlap that the sums go on to float64 after each block of pixels
    Py_ssize_t block_rows, chunk, dy_stride
    Format format
    Py_ssize_t pixels, row_at, dy, panels, packing_room, block, tap_rows, totals  # regions

cdef struct ScatterJob:
    const ScatterPlan* plan
    ConvJob result  # its x is dy, and its y is dx

cdef struct Pixel:  # of dy
    Py_ssize_t sample, in_plane
    Py_ssize_t[AXES] origin  # of its window, counted from the box's corner

cdef struct TapRow:  # neighbouring columns of the product that land in a row of the sums
    Py_ssize_t column, length
    Py_ssize_t plane  # where their channel's sums start
    Py_ssize_t[AXES] offset  # of the first, from a window's origin


cdef inline Setting result_setting(const Setting* setting) noexcept nogil:
    cdef const Problem* conv = &setting.problem
    cdef Setting result = setting[0]
    cdef Problem* dx = &result.problem
    cdef Py_ssize_t a, size
    for a in range(AXES):
        size = conv.windows[a].size
        dx.windows[a] = Axis(size=size, out=size, kernel=1, stride=1, dilation=1, before=0, after=0)
        dx.placements[a] = Placement(size=size, start=0, step=1, phases=1)
    dx.groups = dx.y_channels = dx.block = conv.groups * conv.channels
    dx.channels = dx.outputs = 1
    dx.x_channels_last = dx.y_channels_last = conv.x_channels_last
    return result


cdef inline bint halve_box(const Problem* conv, Scheme* scheme, double least_windows) noexcept nogil:
    """Along the axis that holds most windows, if half of it still holds so many."""
    cdef double windows, most = 0
    cdef int a, best = WIDTH
    for a in range(DEPTH, AXES):
        windows = <double>(scheme.axes[a].box_units // 2) / span(&conv.windows[a])
        if windows > most:
            best, most = a, windows
    if most > least_windows:
        resize_box(&scheme.axes[best], ceil_div(scheme.axes[best].box_units, 2))
    return most > least_windows


cdef inline double rows_in_box(const Problem* conv, const Scheme* scheme) noexcept nogil:
    return outputs_in_plane(conv) * conv.windows[BATCH].out / boxes_in_group(scheme)


cdef inline Py_ssize_t sums_in_plane(const Scheme* scheme) noexcept nogil:
    """Each row is whole vectors."""
    cdef Py_ssize_t width = scheme.axes[WIDTH].box_units
    return box_pixels(scheme) // width * round_up(width, LANES)


cdef inline double most_overlapping(const Problem* conv) noexcept nogil:
    """The windows over one element of x."""
    cdef const Axis* window
    cdef double count = 1
    cdef int a
    for a in range(DEPTH, AXES):
        window = &conv.windows[a]
        count *= min(ceil_div(span(window), window.stride), window.kernel, window.out)
    return count


cdef inline Scheme scatter_scheme(const Setting* setting, const Problem* dx) noexcept nogil:
    """Whole planes if they are small and many, of enough samples and channels to make the product efficient."""
    cdef const Problem* conv = &setting.problem
    cdef Scheme scheme = plain_scheme(dx, 1)
    cdef Py_ssize_t a, tasks = <Py_ssize_t>setting.price.planned_cores, batch = conv.windows[BATCH].out
    for a in range(DEPTH, AXES):
        resize_box(&scheme.axes[a], dx.windows[a].size)
    while sums_in_plane(&scheme) > MOST_HUGE_SUMS:
        halve_box(conv, &scheme, 0)
    while sums_in_plane(&scheme) > MOST_SUMS and halve_box(conv, &scheme, WINDOWS_IN_A_BOX):
        pass
    while boxes_in_group(&scheme) * dx.groups < tasks and rows_in_box(conv, &scheme) >= 2 * WANTED_ROWS:
        if not halve_box(conv, &scheme, WINDOWS_IN_A_BOX):
            break
    cdef Py_ssize_t width = scheme.axes[WIDTH].box_units
    scheme.axes[WIDTH] = axis_scheme(dx.windows[WIDTH], LANES)
    resize_box(&scheme.axes[WIDTH], ceil_div(width, LANES))
    cdef Py_ssize_t planes = max(MOST_SUMS // box_pixels(&scheme), 1)
    cdef Py_ssize_t samples = min(<Py_ssize_t>(2 * WANTED_ROWS / rows_in_box(conv, &scheme)), planes)
    resize_box(&scheme.axes[BATCH], even_part(batch, samples, 1))
    cdef Py_ssize_t channels = ceil_div(dx.groups, ceil_div(2 * tasks, boxes_in_group(&scheme)))
    channels = max(channels, ceil_div(BLOCK_COLUMNS, tap_count(conv)))
    channels = min(channels, planes // scheme.axes[BATCH].box_units)
    scheme.box_groups = scheme.task_outputs = even_part(dx.groups, channels, 1)
    scheme.has_planes = True
    return scheme


cdef inline void prepare_scatter(ScatterPlan* plan, const Setting* setting) noexcept nogil:
    cdef const Problem* conv = &setting.problem
    cdef Plan* result = &plan.result
    cdef Setting of_dx = result_setting(setting)
    cdef Scheme scheme = scatter_scheme(setting, &of_dx.problem)
    cdef double products = outputs_in_plane(conv) * conv.windows[BATCH].out * weight_size(conv)
    start_plan(result, &of_dx, &scheme)
    prepare_emitting(result)
    plan.conv = conv[0]
    plan.threaded = products / LANES / FMAS_IN_A_CYCLE + weight_size(conv) / LANES > setting.price.threaded_cycles
    plan.format = result.float_engine.format_for(conv.outputs)
    plan.chunk = fit_chunk(conv.outputs, CHUNK, 1)
    plan.dy_stride = odd_lines(conv.outputs, sizeof(real))
    plan.block_rows = min(max(2 * conv.outputs, <Py_ssize_t>LEAST_BLOCK_ROWS), <Py_ssize_t>MOST_BLOCK_ROWS)
    plan.block_rows = max(min(MOST_STAGED // plan.dy_stride, plan.block_rows), 1)
    cdef Unpacked largest = from_rows(NULL, conv.storage, 0, plan.chunk, BLOCK_COLUMNS)
    plan.pixels = reserve(&result.scratch, plan.block_rows * sizeof(Pixel))
    plan.row_at = reserve(&result.scratch, plan.block_rows * sizeof(Py_ssize_t))
    plan.dy = reserve_reals(result, plan.block_rows * plan.dy_stride)
    plan.panels = reserve(&result.scratch, packed_cells(plan.chunk + 1, BLOCK_COLUMNS) * sizeof(cell))
    plan.packing_room = reserve_reals(result, result.float_engine.packing_room(&largest, plan.format))
    # A load may start up to a vector before the block.
    plan.block = reserve_reals(result, LANES + plan.block_rows * BLOCK_STRIDE) + LANES * sizeof(real)
    plan.tap_rows = reserve(&result.scratch, BLOCK_COLUMNS * sizeof(TapRow))
    plan.has_totals = most_overlapping(conv) > CHUNK
    if plan.has_totals:
        plan.totals = reserve(&result.scratch, scheme.box_groups * sums_plane(box_pixels(&scheme)) * sizeof(double))


cdef inline Range touching_outputs(const Axis* window, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    """Those whose windows reach into so many inputs."""
    cdef Py_ssize_t lowest_origin = max(first + window.before - span(window) + 1, 0)
    cdef Py_ssize_t stop = min(ceil_div(first + count + window.before, window.stride), window.out)
    return Range(start=min(ceil_div(lowest_origin, window.stride), stop), stop=stop)


cdef inline void list_pixels(const Problem* conv, const ConvBox* box, const Range* outputs, Py_ssize_t first,
                             Py_ssize_t count, Pixel* pixels) noexcept nogil:
    """So many of the pixels that `outputs` span, from number `first` on."""
    cdef Py_ssize_t i, a, rest, output, pitch
    for i in range(count):
        rest, pitch, pixels[i].in_plane = first + i, 1, 0
        for a in range(WIDTH, BATCH, -1):
            output = outputs[a].start + rest % (outputs[a].stop - outputs[a].start)
            rest //= outputs[a].stop - outputs[a].start
            pixels[i].origin[a] = input_at(&conv.windows[a], output, 0) - box.first[a]
            pixels[i].in_plane += output * pitch
            pitch *= conv.windows[a].out
        pixels[i].origin[BATCH], pixels[i].sample = rest, box.first[BATCH] + rest


cdef inline void stage_pixels(const ScatterJob* job, Py_ssize_t group, const Pixel* pixels, Py_ssize_t count,
                              real* staged) noexcept nogil:
    """A row of the group's channels for each pixel. Pixels that are neighbours in memory move together."""
    cdef const Problem* conv = &job.plan.conv
    cdef Py_ssize_t plane = y_pixels(conv), stride = job.plan.dy_stride, at, run, done = 0
    cdef bint has_planes = not conv.y_channels_last and plane > 1
    cdef const Pixel* first
    while done < count:
        first, run = &pixels[done], 1
        while done + run < count and first[run].sample == first.sample and first[run].in_plane == first.in_plane + run:
            run += 1
        if has_planes:
            at = (first.sample * conv.y_channels + group * conv.outputs) * plane + first.in_plane
        else:
            at = (first.sample * plane + first.in_plane) * conv.y_channels + group * conv.outputs
        move_in(plain_move(element(job.result.x, at, conv.storage), plane if has_planes else conv.y_channels,
                           staged + done * stride, stride, run, conv.outputs), has_planes, conv.storage)
        done += run


cdef inline void multiply_block(const ScatterJob* job, Py_ssize_t group, Py_ssize_t rows, Py_ssize_t first_column,
                                Py_ssize_t columns, char* scratch) noexcept nogil:
    cdef const ScatterPlan* plan = job.plan
    cdef const Problem* conv = &plan.conv
    cdef Py_ssize_t done, chunk = plan.chunk, size = filter_size(conv)
    cdef const void* filters
    cdef Unpacked b
    cdef Run run
    cdef Product p = new_product(scratch + plan.dy, <const Py_ssize_t*>(scratch + plan.row_at), rows, &run, plan.format,
                                 panels_at(scratch + plan.panels, chunk + 1, columns), columns,
                                 <real*>(scratch + plan.block))
    p.c_stride = BLOCK_STRIDE
    for done from 0 <= done < conv.outputs by chunk:
        run = Run(start=done, length=min(chunk, conv.outputs - done))
        filters = element(job.result.weight, (group * conv.outputs + done) * size + first_column, conv.storage)
        b = from_rows(filters, conv.storage, size, run.length, columns)
        plan.result.float_engine.pack(&b, plan.format, p.b, <real*>(scratch + plan.packing_room))
        plan.result.float_engine.multiply(&p, run.length, done > 0, NULL)


cdef inline Py_ssize_t list_tap_rows(const Problem* conv, const ConvBox* box, Py_ssize_t group, Py_ssize_t first_column,
                                     Py_ssize_t columns, TapRow* rows) noexcept nogil:
    cdef Py_ssize_t a, rest, tap, count = 0, column = 0, width = conv.windows[WIDTH].kernel
    while column < columns:
        rest = first_column + column
        rows[count].column, rows[count].length = column, min(width - rest % width, columns - column)
        for a in range(WIDTH, BATCH, -1):
            tap, rest = rest % conv.windows[a].kernel, rest // conv.windows[a].kernel
            rows[count].offset[a] = tap * conv.windows[a].dilation
        rows[count].plane = (group * conv.channels + rest - box.group) * sums_plane(box.pixels)
        column += rows[count].length
        count += 1
    return count


cdef inline void add_tap_row(const real* values, Py_ssize_t pixels, Py_ssize_t taps, Py_ssize_t origin,
                             Py_ssize_t stride, real* sums, Py_ssize_t width) noexcept nogil:
    """Add tap i of pixel p to element `origin + p * stride + i` of a row, if it has one.

    A vector of the row gathers all its terms in a register, as a load that overlaps a recent store would wait for it.
    """
    cdef Py_ssize_t x, pixel, shift, first = 0, stop = min(origin + (pixels - 1) * stride + taps, width)
    cdef ivec tap
    cdef vec total, term
    for x from max(origin, 0) & -LANES <= x < stop by LANES:
        while origin + first * stride + taps <= x:
            first += 1
        total = v_load(sums + x)
        pixel, shift = first, origin + first * stride - x
        while pixel < pixels and shift < LANES:
            tap = i_count() - i_all(shift)
            term = v_load(values + pixel * BLOCK_STRIDE - shift)
            total = total + v_from_bits(v_bits(term) & i_greater(tap, i_all(-1)) & i_greater(i_all(taps), tap))
            pixel, shift = pixel + 1, shift + stride
        v_store(sums + x, total)


cdef inline void add_dilated_tap_row(const real* values, Py_ssize_t pixels, Py_ssize_t taps, Py_ssize_t origin,
                                     const Axis* window, real* sums, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t pixel, tap, x
    for pixel in range(pixels):
        for tap in range(taps):
            x = origin + pixel * window.stride + tap * window.dilation
            if 0 <= x < width:
                sums[x] += values[pixel * BLOCK_STRIDE + tap]


cdef inline Py_ssize_t pixels_in_row(const Pixel* pixels, Py_ssize_t count) noexcept nogil:
    """Of so many, those that follow the first along the width."""
    cdef Py_ssize_t run = 1
    while run < count and pixels[run].origin[WIDTH] > pixels[run - 1].origin[WIDTH]:
        run += 1
    return run


cdef inline out_of_line scatter_block(const ConvBox* box, const Pixel* pixels, Py_ssize_t count, const TapRow* rows,
                                      Py_ssize_t row_count, const Axis* across, const real* block,
                                      real* sums) noexcept nogil:
    cdef Py_ssize_t depth = box.count[DEPTH], height = box.count[HEIGHT], width = box.count[WIDTH]
    cdef Py_ssize_t j, z, y, x, run, pitch = box.padded[WIDTH]
    cdef Pixel first
    cdef real* row
    while count:
        first, run = pixels[0], pixels_in_row(pixels, count)
        for j in range(row_count):
            z, y = first.origin[DEPTH] + rows[j].offset[DEPTH], first.origin[HEIGHT] + rows[j].offset[HEIGHT]
            if not (0 <= z < depth and 0 <= y < height):
                continue
            x = first.origin[WIDTH] + rows[j].offset[WIDTH]
            row = sums + rows[j].plane + ((first.origin[BATCH] * depth + z) * height + y) * pitch
            if across.dilation == 1:
                add_tap_row(block + rows[j].column, run, rows[j].length, x, across.stride, row, width)
            else:
                add_dilated_tap_row(block + rows[j].column, run, rows[j].length, x, across, row, width)
        pixels += run
        block += run * BLOCK_STRIDE
        count -= run


cdef inline void add_group(const ScatterJob* job, const ConvBox* box, Py_ssize_t group, Py_ssize_t rows,
                           char* scratch) noexcept nogil:
    """Add the listed pixels' windows to those of a group's channels that the box has."""
    cdef const ScatterPlan* plan = job.plan
    cdef const Problem* conv = &plan.conv
    cdef const Pixel* pixels = <const Pixel*>(scratch + plan.pixels)
    cdef TapRow* tap_rows = <TapRow*>(scratch + plan.tap_rows)
    cdef Py_ssize_t column, columns, count, first_channel = box.group - group * conv.channels
    cdef Py_ssize_t start = max(first_channel, 0) * tap_count(conv)
    cdef Py_ssize_t stop = min(first_channel + box.groups, conv.channels) * tap_count(conv)
    stage_pixels(job, group, pixels, rows, <real*>(scratch + plan.dy))
    for column from start <= column < stop by BLOCK_COLUMNS:
        columns = min(stop - column, <Py_ssize_t>BLOCK_COLUMNS)
        multiply_block(job, group, rows, column, columns, scratch)
        count = list_tap_rows(conv, box, group, column, columns, tap_rows)
        scatter_block(box, pixels, rows, tap_rows, count, &conv.windows[WIDTH],
                      <const real*>(scratch + plan.block), <real*>(scratch + plan.result.emitting.sums))


cdef inline void move_to_totals(real* sums, double* totals, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t at
    for at from 0 <= at < size by LANES:
        add_to_doubles(totals + at, v_load(sums + at))
        v_store(sums + at, v_all(0))


cdef inline out_of_line scatter_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const ScatterJob* job = <const ScatterJob*>context
    cdef const ScatterPlan* plan = job.plan
    cdef const Problem* conv = &plan.conv
    cdef char* scratch = worker.scratch
    cdef Py_ssize_t a, i, first, rows, block_rows, group, pixels = 1
    cdef real* sums = <real*>(scratch + plan.result.emitting.sums)
    cdef double* totals = <double*>(scratch + plan.totals)
    cdef Range[AXES] outputs
    cdef ConvBox box
    locate_box(&plan.result, index, &box)
    for a in range(AXES):
        outputs[a] = touching_outputs(&conv.windows[a], box.first[a], box.count[a])
        pixels *= outputs[a].stop - outputs[a].start
    block_rows = even_part(max(pixels, 1), plan.block_rows, 1)
    for i in range(block_rows):
        (<Py_ssize_t*>(scratch + plan.row_at))[i] = i * plan.dy_stride
    cdef Py_ssize_t size = box.groups * sums_plane(box.pixels)
    fill_lines(sums, 0, 1, size, 0)
    if plan.has_totals:
        memset(totals, 0, size * sizeof(double))
    for first from 0 <= first < pixels by block_rows:
        rows = min(pixels - first, block_rows)
        list_pixels(conv, &box, outputs, first, rows, <Pixel*>(scratch + plan.pixels))
        for group in range(box.group // conv.channels, ceil_div(box.group + box.groups, conv.channels)):
            add_group(job, &box, group, rows, scratch)
        if plan.has_totals:
            move_to_totals(sums, totals, size)
    if plan.has_totals:
        for i in range(size):
            sums[i] = <real>totals[i]
    emit(&job.result, &box, box.group, box.groups, scratch)
