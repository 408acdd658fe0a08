# What the gradient's methods with vectors along the output channels share: the forward product, transposed.
#
# A task takes a patch of the weight, some input channels by some output channels of one group, through one part of the
# boxes. It stages x as the forward pass does, and dy beside it, and adds their outer products to the patch's sums.
# Every so often it flushes those into compensated totals, so that a long sum stays accurate.
from libc.math cimport pow

from common.activation cimport IDENTITY, Activation
from common.integers cimport Range, ceil_div, even_part, round_up
from common.move cimport Epilogue, epilogue_size, move_floored, plain_move, prepare_epilogue
from common.scratch cimport reserve
from common.storage cimport NATIVE
from common.tasks cimport TaskRunner, Worker
from common.vector cimport LANES, add_compensated, out_of_line, real, v_all, v_load, vec
from conv.box cimport list_rows, locate_box, reserve_row_list
from conv.cost cimport Prices, Setting
from conv.gradient.dy cimport stage_dy
from conv.gradient.method cimport (GradientChoice, GradientJob, GradientPlan, Offers, add_up_parts, boxes_of_part,
                                   most_parts, offer, part_at, parts_bytes, shared_cycles, sum_parts)
from conv.plan cimport ConvBox, Plan, reserve_reals
from conv.problem cimport AXES, Problem, is_depthwise, tap_count
from conv.scheme cimport Scheme, box_pixels, box_rows, boxes_in_group, slot_count
from conv.stage cimport Source, channels_of_x, prepare_staging, stage
from product.engine cimport Outer, new_outer, rounds
from product.registers cimport PANEL

cdef enum:
    SMALLEST_PATCH = 16  # channels on a side
    LARGEST_PATCH = 256
    CLASHING_PIXELS = 512  # bytes; pixels a multiple of this apart compete for a few sets of the nearest cache
    MOST_PATCH_SCRATCH = 12 * 1024 * 1024  # bytes
    CHUNK_ROWS = 128  # terms that are summed in a register
    FLUSHED_CHUNKS = 32  # that the sums take before they are flushed
    ADDING_CYCLES = 4  # for each vector of the sums, when a box adds to it
    WRITING_CYCLES = 12  # for each vector of a part

cdef extern from *:
    const double SCRATCH_PENALTY_POWER "8"  # of the factor by which scratch passes its limit

cdef struct Patch:
    Py_ssize_t index  # of the task
    Py_ssize_t group, first_channel, channels, first_output, outputs  # within the group
    Py_ssize_t chunks, flushes  # in the sums, and in the totals

ctypedef void (*BoxStep)(const GradientJob* job, Patch* patch, const ConvBox* box, char* scratch) noexcept nogil
ctypedef void (*Flush)(const GradientJob* job, const Patch* patch, char* scratch) noexcept nogil

cdef struct Patches:  # a method's own part of the plan starts with this
    BoxStep add_box  # adds the staged box to the sums, and calls `end_chunks`
    Flush flush  # moves the sums, which are (panels, slots, channels, PANEL), to the totals
    Py_ssize_t flushed_chunks
    Py_ssize_t panel_stride  # of the sums
    Py_ssize_t dy, outer_room, sums, totals, lost, epilogue  # regions. The totals are (channels, taps, outputs).

cdef struct Filters:  # the weight, as patches see it
    Py_ssize_t groups, channels, outputs

cdef struct PatchCosts:  # what a method adds to staging and multiplying
    double box_cycles
    double products  # that a chunk takes
    double staged_share  # of the box of x
    double needed_share  # of the multiplications
    double flush_cycles  # for each vector of the sums
    Py_ssize_t flushed_boxes
    double scratch_elements


cdef inline Filters filters_of(const Problem* problem) noexcept nogil:
    """The groups of a depthwise weight are the outputs of a single one."""
    if is_depthwise(problem):
        return Filters(groups=1, channels=1, outputs=problem.groups)
    return Filters(groups=problem.groups, channels=problem.channels, outputs=problem.outputs)


cdef inline Py_ssize_t pixel_length(Py_ssize_t channels) noexcept nogil:
    return channels + LANES if channels * sizeof(real) % CLASHING_PIXELS == 0 else channels


cdef inline out_of_line set_patch(const Setting* setting, Py_ssize_t channels, Py_ssize_t outputs,
                                  GradientChoice* choice) noexcept nogil:
    """A patch's own problem has the lengths of its staged pixels."""
    cdef Filters filters = filters_of(&setting.problem)
    choice.patch_channels = channels
    choice.patch_outputs = min(outputs, round_up(filters.outputs, LANES))
    choice.patches = (filters.groups * ceil_div(filters.channels, choice.patch_channels)
                      * ceil_div(filters.outputs, choice.patch_outputs))
    cdef Problem* staged = &choice.staged
    staged[0] = setting.problem
    staged.storage, staged.groups = NATIVE, 1
    staged.outputs = staged.y_channels = staged.block = pixel_length(choice.patch_outputs)
    staged.channels = staged.outputs if is_depthwise(&setting.problem) else pixel_length(choice.patch_channels)


cdef inline void choose_patch(const Setting* setting, Py_ssize_t side, GradientChoice* choice,
                              Setting* of_a_patch) noexcept nogil:
    """Take patches of about `side` channels each way."""
    cdef Filters filters = filters_of(&setting.problem)
    cdef Py_ssize_t output_unit = LANES if side < PANEL else PANEL
    set_patch(setting, even_part(filters.channels, side, 1), even_part(filters.outputs, side, output_unit), choice)
    of_a_patch[0] = setting[0]
    of_a_patch.problem = choice.staged


cdef inline out_of_line share_patches(const Setting* setting, int threads, GradientChoice* choice) noexcept nogil:
    """Halve the longer side while each task still has a thread to itself.

    An engine that rounds takes its gains from all the outputs of a patch, so those must stay together.
    """
    cdef GradientChoice halved = choice[0]
    cdef Py_ssize_t channels, outputs
    while True:
        channels, outputs = choice.patch_channels, choice.patch_outputs
        if outputs > max(channels, <Py_ssize_t>SMALLEST_PATCH) and not rounds(setting.engine):
            outputs = round_up(outputs // 2, LANES)
        elif channels > SMALLEST_PATCH:
            channels = round_up(ceil_div(channels, 2), LANES)
        set_patch(setting, channels, outputs, &halved)
        if halved.patches == choice.patches or halved.patches * halved.parts > threads:
            return
        choice[0] = halved


cdef inline double outer_rounding_cycles(const Prices* price, const GradientChoice* choice, PatchCosts extra,
                                         double sums) noexcept nogil:
    """For one box. Each product rounds its own rows of x and of dy, and scales its sums."""
    cdef double x_vectors = slot_count(&choice.scheme) * ceil_div(choice.patch_channels, LANES)
    cdef double dy_vectors = extra.products * (choice.patch_outputs // LANES + 2)  # and its gain
    cdef Py_ssize_t rows = box_rows(&choice.scheme)
    cdef double chunks = ceil_div(rows, CHUNK_ROWS)
    return (price.round_column * (rows * extra.needed_share + price.column_rows * chunks) * (x_vectors + dy_vectors)
            + price.scale_sum * chunks * sums)


cdef inline out_of_line offer_patches(const Setting* setting, GradientChoice* choice, PatchCosts extra,
                                      Offers* offers) noexcept nogil:
    """Offer a patch and its scheme, with each power of two for the parts."""
    cdef const Prices* price = &setting.price
    cdef const Scheme* scheme = &choice.scheme
    cdef Py_ssize_t a, boxes = boxes_in_group(scheme), part_boxes, tasks
    cdef double full_boxes = 1, staged_x = choice.staged.channels, task
    for a in range(AXES):
        full_boxes *= <double>scheme.axes[a].units / scheme.axes[a].box_units
        staged_x *= scheme.axes[a].extent
    cdef double staged = staged_x + box_pixels(scheme) * choice.staged.outputs
    cdef double vectors = choice.patch_channels * (choice.patch_outputs // LANES)  # for each slot or tap
    cdef double sums = slot_count(scheme) * vectors, totals = tap_count(&setting.problem) * vectors
    cdef double scratch = sizeof(real) * (staged + extra.scratch_elements + (sums + 2 * totals) * LANES)
    cdef double box = price.copy_in * (staged - (1 - extra.staged_share) * staged_x) / LANES + extra.box_cycles
    box += price.fma * box_rows(scheme) * sums * extra.needed_share / setting.engine.speed
    if rounds(setting.engine):
        box += outer_rounding_cycles(price, choice, extra, sums)
    box = full_boxes / boxes * box + ADDING_CYCLES * sums + price.box
    choice.parts = 1
    while choice.parts <= most_parts(setting, boxes, choice.patches):
        part_boxes, tasks = ceil_div(boxes, choice.parts), choice.patches * choice.parts
        task = part_boxes * box + WRITING_CYCLES * totals
        task += extra.flush_cycles * ceil_div(part_boxes, extra.flushed_boxes) * sums
        choice.cycles = shared_cycles(setting, task, tasks)
        choice.cycles *= pow(max(scratch / MOST_PATCH_SCRATCH, 1.0), SCRATCH_PENALTY_POWER)
        offer(offers, choice)
        choice.parts *= 2


cdef inline out_of_line prepare_patches(GradientPlan* plan, Patches* patches, BoxStep add_box,
                                        Flush flush) noexcept nogil:
    cdef Plan* boxes = &plan.boxes
    cdef Py_ssize_t channels = plan.choice.patch_channels, outputs = plan.choice.patch_outputs
    cdef Py_ssize_t totals = tap_count(&plan.problem) * channels * outputs
    plan.own, plan.work_bytes = patches, parts_bytes(plan)
    boxes.row_at = reserve_row_list(boxes)
    patches.add_box, patches.flush, patches.flushed_chunks = add_box, flush, FLUSHED_CHUNKS
    patches.panel_stride = <Py_ssize_t>slot_count(&boxes.scheme) * channels * PANEL
    prepare_staging(boxes)
    patches.dy = reserve_reals(boxes, box_pixels(&boxes.scheme) * boxes.problem.outputs)
    patches.sums = reserve_reals(boxes, ceil_div(outputs, PANEL) * patches.panel_stride)
    patches.outer_room = reserve_reals(boxes, boxes.engine.outer_room(CHUNK_ROWS, outputs))
    patches.totals = reserve_reals(boxes, totals)
    patches.lost = reserve_reals(boxes, totals)
    patches.epilogue = reserve(&boxes.scratch, epilogue_size(outputs, 0))


cdef inline const Patches* patches_of(const GradientJob* job) noexcept nogil:
    return <const Patches*>job.plan.own


cdef inline Outer patch_product(const GradientJob* job, const Patch* patch, char* scratch) noexcept nogil:
    """The product of the staged x and dy, into the sums. It lacks its terms and its runs."""
    cdef const Patches* patches = patches_of(job)
    cdef const real* x = <const real*>(scratch + job.plan.boxes.staging.region)
    cdef Outer p = new_outer(x, <const real*>(scratch + patches.dy), ceil_div(patch.outputs, LANES),
                             <real*>(scratch + patches.sums), patches.panel_stride, patch.chunks > 0)
    p.room = <real*>(scratch + patches.outer_room)
    return p


cdef inline void take_chunk(Outer* p, const Py_ssize_t* a_at, const Py_ssize_t* b_at, Py_ssize_t rows, Py_ssize_t chunk,
                            Py_ssize_t chunks) noexcept nogil:
    """Make one of so many even chunks of the listed rows the product's terms."""
    cdef Py_ssize_t first = rows * chunk // chunks
    p.a_at, p.b_at = a_at + first, b_at + first
    p.terms = rows * (chunk + 1) // chunks - first


cdef inline void flush_sums(const GradientJob* job, Patch* patch, char* scratch) noexcept nogil:
    patches_of(job).flush(job, patch, scratch)
    patch.chunks = 0
    patch.flushes += 1


cdef inline void end_chunks(const GradientJob* job, Patch* patch, Py_ssize_t count, char* scratch) noexcept nogil:
    patch.chunks += count
    if patch.chunks >= patches_of(job).flushed_chunks:
        flush_sums(job, patch, scratch)


cdef inline void add_to_totals(const Patches* patches, const Patch* patch, Py_ssize_t at, vec value,
                               char* scratch) noexcept nogil:
    cdef vec* total = <vec*>(<real*>(scratch + patches.totals) + at)
    cdef vec* lost = <vec*>(<real*>(scratch + patches.lost) + at)
    if not patch.flushes:
        total[0] = value
        return
    if patch.flushes == 1:
        lost[0] = v_all(0)
    add_compensated(total, lost, value)


cdef inline out_of_line flush_taps(const GradientJob* job, const Patch* patch, char* scratch) noexcept nogil:
    """For sums with a slot for each tap."""
    cdef const Patches* patches = patches_of(job)
    cdef const GradientChoice* choice = &job.plan.choice
    cdef Py_ssize_t first, output, channel, tap, row_in_totals, taps = tap_count(&job.plan.problem)
    cdef const real* panel = <const real*>(scratch + patches.sums)
    cdef const real* row
    for first from 0 <= first < patch.outputs by PANEL:
        for channel in range(patch.channels):
            for tap in range(taps):
                row = panel + (tap * choice.patch_channels + channel) * PANEL
                row_in_totals = (channel * taps + tap) * choice.patch_outputs + first
                for output from 0 <= output < min(patch.outputs - first, <Py_ssize_t>PANEL) by LANES:
                    add_to_totals(patches, patch, row_in_totals + output, v_load(row + output), scratch)
        panel += patches.panel_stride


cdef inline Patch locate_patch(const GradientPlan* plan, Py_ssize_t index) noexcept nogil:
    cdef const GradientChoice* choice = &plan.choice
    cdef Filters filters = filters_of(&plan.problem)
    cdef Py_ssize_t across = ceil_div(filters.outputs, choice.patch_outputs)
    cdef Py_ssize_t down = ceil_div(filters.channels, choice.patch_channels)
    cdef Py_ssize_t number = index % choice.patches
    cdef Patch patch
    patch.index = index
    patch.first_output = number % across * choice.patch_outputs
    patch.first_channel = number // across % down * choice.patch_channels
    patch.group = number // across // down
    patch.outputs = min(choice.patch_outputs, filters.outputs - patch.first_output)
    patch.channels = min(choice.patch_channels, filters.channels - patch.first_channel)
    patch.chunks = patch.flushes = 0
    return patch


cdef inline void stage_patch(const GradientJob* job, const Patch* patch, ConvBox* box, char* scratch) noexcept nogil:
    cdef const Problem* problem = &job.plan.problem
    cdef const Plan* boxes = &job.plan.boxes
    cdef Py_ssize_t first_output = patch.group * problem.outputs + patch.first_output
    cdef real* staged = <real*>(scratch + boxes.staging.region)
    cdef Source x = channels_of_x(problem, boxes, job.x, patch.group * problem.channels + patch.first_channel,
                                  patch.channels)
    if is_depthwise(problem):
        x.first_channel, x.channels = first_output, patch.outputs
    stage_dy(job, box, first_output, patch.outputs, boxes.problem.outputs, 0, <real*>(scratch + patches_of(job).dy))
    stage(x, box, staged)
    box.staged = staged


cdef inline void write_patch(const GradientJob* job, const Patch* patch, real* part, char* scratch) noexcept nogil:
    cdef const Patches* patches = patches_of(job)
    cdef Filters filters = filters_of(&job.plan.problem)
    cdef Py_ssize_t taps = tap_count(&job.plan.problem), output = patch.group * filters.outputs + patch.first_output
    cdef real* corner = part + (output * filters.channels + patch.first_channel) * taps
    cdef Epilogue none = prepare_epilogue(<real*>(scratch + patches.epilogue), NULL, NULL, 0, patch.outputs,
                                          Activation(kind=IDENTITY, slope=0))
    move_floored(plain_move(scratch + patches.totals, job.plan.choice.patch_outputs, corner, filters.channels * taps,
                            patch.outputs, patch.channels * taps), &none, True, False, NATIVE)


cdef inline out_of_line patch_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>context
    cdef const GradientPlan* plan = job.plan
    cdef Py_ssize_t number, part = index // plan.choice.patches
    cdef Range numbers = boxes_of_part(plan, part)
    cdef Patch patch = locate_patch(plan, index)
    cdef ConvBox box
    for number in range(numbers.start, numbers.stop):
        locate_box(&plan.boxes, number, &box)
        list_rows(&plan.boxes, &box, plan.boxes.problem.channels, worker.scratch)
        stage_patch(job, &patch, &box, worker.scratch)
        patches_of(job).add_box(job, &patch, &box, worker.scratch)
    if patch.chunks:
        flush_sums(job, &patch, worker.scratch)
    write_patch(job, &patch, part_at(job, part), worker.scratch)


cdef inline bint run_patches(const GradientJob* job, TaskRunner run_tasks) except -1:
    """For a method that takes any data."""
    sum_parts(job, patch_task, run_tasks)
    add_up_parts(job, run_tasks)
    return True
