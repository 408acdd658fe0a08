# Searches for a convolution's cheapest scheme, from shapes alone and never from the thread count.
# sharing.pxd then suits it to the threads.
#
# Each proposal starts from its smallest box, which grows while the estimate of its cycles falls. This is compiled
# because a search takes hundreds of estimates, and every new shape needs one.
from libc.math cimport INFINITY, ceil, log, log2

from common.integers cimport ceil_div
from common.vector cimport LANES, out_of_line, real
from conv.cost cimport FMAS_IN_A_CYCLE, Cost, Setting, Sizes, box_sizes, miss_rate
from conv.method cimport Method
from conv.problem cimport AXES, BATCH, WIDTH
from conv.scheme cimport AxisScheme, Scheme, resize_box

cdef enum:
    MOST_SCRATCH = 8 * 1024 * 1024
    RAGGED_ROWS = 32  # with so few, the cost of a box jumps as it grows, by how well its tiles and vectors fit
    ROW_OVERHEAD = 24  # staging and emitting a row costs about as much as so many pixels more

cdef extern from *:
    const double PAST_THE_BEST "1.15"  # a box stops growing when it costs so much more than a smaller one did
    const double HUGE_FILTER_ROOM "1.1"  # times the smallest box's scratch, where that is already past the limit
    const double EDGE_BOX_OVERHEAD "0.1"  # the share of a box's cost that a smaller one at an edge pays in full
    const double HALVED_TASKS_PENALTY "0.01"  # so that of two like schemes, the one that suits more cores wins

cdef struct Choice:
    const Method* method
    Scheme scheme
    double cycles, scratch_bytes
    Cost cost
    double reading  # cycles of all boxes, for the packed weights
    double boxes, tasks_in_box
    double mean_box  # its cost over that of a whole one
    double rows  # of a box's product
    double roomy_bytes  # a box with more scratch than this gains nothing by growing


cdef inline double starved_cycles(const Sizes* s, double vectors) noexcept nogil:
    """How long a box waits for so many vectors of weights from memory, beyond what its product hides."""
    return max(vectors * s.price.memory_weight - s.rows * s.vectors * s.depth / FMAS_IN_A_CYCLE, 0.0)


cdef inline double weight_cycles(const Sizes* s) noexcept nogil:
    """For one box to read its packed weights from wherever all of them fit."""
    cdef double total = s.problem.groups * s.problem.outputs * s.stored * sizeof(real)
    cdef double vectors = s.outputs * s.stored / LANES
    cdef double shared = vectors * miss_rate(total, s.price.own_cache / 2)
    cdef double far = vectors * miss_rate(total, s.price.shared_cache)
    return s.price.shared_weight * shared + s.price.far_weight * far + starved_cycles(s, far)


cdef inline out_of_line estimate(const Setting* setting, Choice* choice) noexcept nogil:
    """Fill in what follows from the method and the scheme."""
    cdef const Scheme* scheme = &choice.scheme
    cdef Sizes s = box_sizes(setting, scheme)
    cdef Cost cost = choice.method.cost(&s)
    cdef double share = <double>setting.problem.groups / scheme.box_groups
    cdef double boxes = ceil(share), full_boxes = share, reading = 0
    cdef int a
    for a in range(AXES):
        share = <double>scheme.axes[a].units / scheme.axes[a].box_units
        boxes *= ceil(share)
        full_boxes *= share
    cdef double paid_boxes = (1 - EDGE_BOX_OVERHEAD) * full_boxes + EDGE_BOX_OVERHEAD * boxes
    cdef double cycles = paid_boxes * (cost.staging + cost.summing) + cost.packing
    # Threads do not finish together, and two stage the box that they share. An odd number of boxes always has one.
    cycles += cost.summing / s.tasks / 2 + (cost.staging if boxes % 2 else cost.staging / 2)
    if not cost.packs_in_task:  # in a network, the first pass over the weights finds them in no cache
        reading = boxes * weight_cycles(&s) + min(boxes, 2.0) * starved_cycles(&s, s.vectors * s.stored)
        reading *= cost.read_share
    cycles += reading
    cdef double halvings = max(log2(s.price.enough_tasks / (boxes * s.tasks)), 0.0)
    choice.cycles = cycles * (1 + HALVED_TASKS_PENALTY * halvings)
    choice.scratch_bytes, choice.rows = cost.scratch_bytes, s.rows
    choice.cost, choice.reading = cost, reading
    choice.boxes, choice.tasks_in_box, choice.mean_box = boxes, s.tasks, paid_boxes / boxes
    # Only reading large weights fewer times is worth a box that overflows the core's cache.
    choice.roomy_bytes = max(s.price.own_cache, s.outputs * s.stored * sizeof(real))


cdef inline Choice new_choice(const Setting* setting, const Method* method, const Scheme* scheme) noexcept nogil:
    cdef Choice choice
    choice.method, choice.scheme = method, scheme[0]
    estimate(setting, &choice)
    return choice


cdef inline Py_ssize_t next_size(Py_ssize_t count, Py_ssize_t total) noexcept nogil:
    """About a third more than `count`, and such that `total` divides evenly."""
    cdef Py_ssize_t wanted = count + ceil_div(count, 3)
    cdef Py_ssize_t parts = min(ceil_div(total, wanted), ceil_div(total, count) - 1)
    return max(ceil_div(total, max(parts, 1)), count + 1)


cdef inline double saving_by_growth(AxisScheme axis, double overhead) noexcept nogil:
    """How much less is staged for each output if the box grows along the axis, for each doubling of its size."""
    cdef AxisScheme grown = axis
    resize_box(&grown, next_size(axis.box_units, axis.units))
    cdef double before = (axis.extent + overhead) / axis.box_units
    cdef double after = (grown.extent + overhead) / grown.box_units
    return log(before / after) / log(<double>grown.box_units / axis.box_units)


cdef inline out_of_line grow_box(const Setting* setting, Scheme* scheme, bint* has_grown) noexcept nogil:
    """Along the spatial axis where that saves most. Planes then take more groups, and the batch comes last."""
    cdef double saving, best_saving = -INFINITY
    cdef int a, best = BATCH
    for a in range(WIDTH, BATCH, -1):
        if scheme.axes[a].box_units < scheme.axes[a].units:
            saving = saving_by_growth(scheme.axes[a], ROW_OVERHEAD if a == WIDTH else 0)
            if saving > best_saving:
                best, best_saving = a, saving
    cdef AxisScheme* axis = &scheme.axes[best]
    has_grown[0] = True
    if best == BATCH and scheme.has_planes and scheme.box_groups < setting.problem.groups:
        scheme.box_groups = next_size(scheme.box_groups, setting.problem.groups)
        scheme.task_outputs = scheme.box_groups * setting.problem.outputs
    elif axis.box_units < axis.units:
        resize_box(axis, next_size(axis.box_units, axis.units))
    else:
        has_grown[0] = False


cdef inline bint grow(const Setting* setting, Choice* choice) noexcept nogil:
    """Take the next larger box, if there is one."""
    cdef bint has_grown
    grow_box(setting, &choice.scheme, &has_grown)
    if has_grown:
        estimate(setting, choice)
    return has_grown


cdef inline out_of_line try_boxes(const Setting* setting, Choice choice, Choice* best) noexcept nogil:
    """Grow the box, and replace `best` by any choice that is cheaper."""
    cdef double fewest = INFINITY, most_scratch = MOST_SCRATCH
    # A huge filter fills the cache even with one output, and then a larger box costs little more.
    cdef double roomy = max(choice.roomy_bytes, 2 * choice.scratch_bytes)
    if choice.method.takes_any_filter:
        most_scratch = max(most_scratch, HUGE_FILTER_ROOM * choice.scratch_bytes)
    while choice.scratch_bytes <= most_scratch:
        if choice.cycles > PAST_THE_BEST * fewest and choice.rows > RAGGED_ROWS:
            return
        fewest = min(fewest, choice.cycles)
        if choice.cycles < best.cycles:
            best[0] = choice
        if choice.scratch_bytes >= roomy or not grow(setting, &choice):
            return


cdef inline Choice filled(const Setting* setting, Choice choice, double rows, double most_bytes) noexcept nogil:
    """With the box grown until its product has so many rows, or its scratch so many bytes."""
    while choice.rows < rows and choice.scratch_bytes < most_bytes and grow(setting, &choice):
        pass
    return choice
