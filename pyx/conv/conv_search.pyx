"""Searches for a convolution's cheapest scheme, from shapes alone and never from the thread count.

A scheme is a method, a way to compute each axis, and the size of a box. Each method starts from its smallest box,
which grows while the estimate of its cycles falls. This is compiled because a search takes hundreds of estimates, and
every new shape needs one. It has no vectors, so one module serves all instruction sets.
"""
from libc.math cimport INFINITY, log

from common.axis cimport Axis
from common.integers cimport ceil_div, even_part, round_up
from conv.cost cimport Estimate, Prices, estimate, packs_in_task, reads_in_place, writes_in_place
from conv.scheme cimport (AXES, BATCH, DEPTHWISE, DIRECT, DOTS, HEIGHT, PLANAR, STAGED_DEPTHWISE, WIDTH, WINOGRAD,
                          AxisScheme, Method, Problem, Scheme, Target, axis_scheme, filter_taps, has_inner_pixels,
                          needed_share, resize_box, set_pitches, set_staging, slot_count, stored_count)

cdef enum:
    MOST_SCRATCH = 8 * 1024 * 1024
    MOST_TAPS = 512  # for the methods that do not cut a window into chunks
    MOST_FLOAT32_POINTS = 36  # in both axes together; more lose too much precision
    MOST_SCHEMES = 24
    MOST_DEPTHWISE_GROUPS = 256  # in a box, so that a few rows of it stay in the nearest cache
    MOST_SLIDING_OUTPUTS = 4  # with more, sharing each load between output channels saves more than between rows
    PLANAR_TASK_OUTPUTS = 48
    RAGGED_ROWS = 12  # with so few, the cost of a box jumps as it grows, by how well its tiles fit
    ROW_OVERHEAD = 24  # staging and emitting a row costs about as much as so many pixels more

cdef Py_ssize_t[4] TASK_OUTPUTS = [32, 16, 64, 160]  # the first for every method, and the others for the best
cdef double PAST_THE_BEST = 1.15  # a box stops growing when it costs so much more than a smaller one did
cdef double LEAST_OVERHEAD = 1.1  # of any scheme, over its multiplications
cdef double HUGE_FILTER_ROOM = 1.1  # scratch beyond that of the smallest box, where that is already past the limit


cdef bint suits_winograd(const Axis* window, Py_ssize_t points) noexcept:
    cdef Py_ssize_t taps = ceil_div(window.kernel, window.stride)
    if window.kernel <= window.stride or min(window.stride, window.dilation) > 1 or not has_inner_pixels(window):
        return False
    # Pieces must fill their tiles, or the transform would read inputs that the guard does not look at.
    return taps < points or taps % (points // 2) == 1


cdef inline Scheme with_groups(Scheme scheme, Method method, Py_ssize_t groups, Py_ssize_t outputs) noexcept:
    scheme.method, scheme.box_groups, scheme.task_outputs = method, groups, outputs
    return scheme


cdef inline Scheme with_axis(Scheme scheme, int axis, Py_ssize_t points, Py_ssize_t lanes) noexcept:
    scheme.axes[axis] = axis_scheme(scheme.axes[axis].window, points, lanes)
    return scheme


cdef class Search:
    cdef Problem problem
    cdef Target target
    cdef Prices prices
    cdef Scheme[MOST_SCHEMES] smallest  # every method that applies, each with its smallest box
    cdef int count

    def __init__(self, Problem problem, Target target, Prices prices):
        self.problem, self.target, self.prices = problem, target, prices
        cdef Scheme plain
        cdef int axis
        for axis in range(AXES):
            plain.axes[axis] = axis_scheme(problem.windows[axis], 1, 1)
        plain = with_groups(plain, DIRECT, 1, self.task_outputs(TASK_OUTPUTS[0], target.panel))
        self.add(plain)
        self.add(with_groups(plain, DOTS, 1, plain.task_outputs))
        self.add_planar(plain)
        if filter_taps(&problem) <= MOST_TAPS:
            self.add_winograd(plain)
            if problem.channels == problem.outputs == 1 < problem.groups:
                self.add_depthwise(plain)

    cdef Py_ssize_t task_outputs(self, Py_ssize_t most, Py_ssize_t unit) noexcept:
        """Phases of y with channels first are woven together, so a task must have whole blocks of them."""
        cdef const Problem* p = &self.problem
        cdef Py_ssize_t whole = unit
        while p.phases > 1 and not p.y_channels_last and whole % (p.phases * p.block):
            whole += unit
        return min(even_part(p.outputs, most, whole), round_up(p.outputs, unit))

    cdef void add(self, Scheme scheme) noexcept:
        self.smallest[self.count] = scheme
        self.count += 1

    cdef void add_depthwise(self, Scheme plain) noexcept:
        cdef Py_ssize_t groups = self.problem.groups, panel = self.target.panel, widest = self.target.widest
        cdef Py_ssize_t together = even_part(groups, MOST_DEPTHWISE_GROUPS, panel)
        if self.problem.x_channels_last and self.problem.y_channels_last and self.problem.pads_with_zeros:
            self.add(with_groups(with_axis(plain, WIDTH, 1, widest), DEPTHWISE, min(together, groups), together))
        else:
            self.add(with_groups(with_axis(plain, HEIGHT, 1, widest), STAGED_DEPTHWISE, min(panel, groups), panel))

    cdef void add_planar(self, Scheme plain) noexcept:
        cdef const Problem* p = &self.problem
        cdef Py_ssize_t together = 1, outputs = p.outputs
        if p.x_channels_last or p.y_channels_last:  # transpositions want whole vectors of channels
            together = even_part(p.groups, 2 * self.target.lanes // min(p.channels, outputs), 1)
        cdef Scheme planar = with_groups(with_axis(plain, WIDTH, 1, self.target.lanes), PLANAR, together,
                                         together * outputs)
        cdef Scheme sliding = with_axis(planar, HEIGHT, 1, self.target.widest)
        if together == 1:
            planar.task_outputs = min(outputs, self.task_outputs(PLANAR_TASK_OUTPUTS, self.target.tile_rows))
        self.add(planar)
        if (outputs <= MOST_SLIDING_OUTPUTS and p.windows[HEIGHT].kernel > 1
                and filter_taps(p) * p.channels <= MOST_TAPS):
            self.add(sliding)

    cdef void add_winograd(self, Scheme plain) noexcept:
        cdef Py_ssize_t down, across
        plain.method = WINOGRAD
        for down in (1, 4, 6, 8):
            for across in (1, 4, 6, 8):
                if (down * across > 1 and (down * across <= MOST_FLOAT32_POINTS or not self.problem.is_float32)
                        and (down == 1 or suits_winograd(&self.problem.windows[HEIGHT], down))
                        and (across == 1 or suits_winograd(&self.problem.windows[WIDTH], across))):
                    self.add(with_axis(with_axis(plain, HEIGHT, down, 1), WIDTH, across, 1))

    cdef bint grow(self, Scheme* scheme) noexcept:
        """Grow the box along the axis where that saves most of what neighbouring boxes both read, if it can grow."""
        cdef AxisScheme now, grown
        cdef double saving, best_saving = -INFINITY, overhead
        cdef int axis, best = BATCH
        for axis in range(WIDTH, BATCH, -1):
            now = grown = scheme.axes[axis]
            if now.box_units < now.units:
                resize_box(&grown, next_size(now.box_units, now.units))
                overhead = ROW_OVERHEAD if axis == WIDTH else 0
                saving = log((now.extent + overhead) / now.box_units / ((grown.extent + overhead) / grown.box_units))
                saving /= log(<double>grown.box_units / now.box_units)
                if saving > best_saving:
                    best, best_saving = axis, saving
        if best == BATCH and scheme.method == PLANAR and scheme.box_groups < self.problem.groups:
            scheme.box_groups = next_size(scheme.box_groups, self.problem.groups)
            scheme.task_outputs = scheme.box_groups * self.problem.outputs
            return True
        now = scheme.axes[best]
        if now.box_units == now.units:
            return False
        resize_box(&scheme.axes[best], next_size(now.box_units, now.units))
        return True

    cdef double try_boxes(self, Scheme scheme, double best_cycles, Scheme* best) noexcept:
        """Put the scheme's best box in `best` if it takes under `best_cycles`, and give the fewest cycles so far."""
        cdef Estimate cost = estimate(&self.problem, &self.target, &self.prices, &scheme)
        # A huge filter fills the cache even with one output, and then a larger box costs little more.
        cdef double roomy = max(cost.roomy_bytes, 2 * cost.scratch_bytes), fewest = INFINITY, most = MOST_SCRATCH
        if scheme.method in (DIRECT, PLANAR):  # which must take any filter
            most = max(most, HUGE_FILTER_ROOM * cost.scratch_bytes)
        while cost.scratch_bytes <= most and (cost.cycles <= PAST_THE_BEST * fewest or cost.rows <= RAGGED_ROWS):
            fewest = min(fewest, cost.cycles)
            if cost.cycles < best_cycles:
                best_cycles, best[0] = cost.cycles, scheme
            if cost.scratch_bytes >= roomy or not self.grow(&scheme):
                break
            cost = estimate(&self.problem, &self.target, &self.prices, &scheme)
        return best_cycles

    cdef double least_cycles(self, const Scheme* scheme) noexcept:
        """What the multiplications alone take, at two vectors in a cycle."""
        cdef double terms = slot_count(scheme) * self.problem.channels * self.problem.groups
        cdef Py_ssize_t axis, outputs = self.problem.outputs, lanes = self.target.lanes
        for axis in range(AXES):
            terms *= <double>scheme.axes[axis].units * scheme.axes[axis].unit_rows * scheme.axes[axis].lanes
            terms *= needed_share(&scheme.axes[axis])
        return terms * (round_up(outputs, lanes) if scheme.method in (DIRECT, WINOGRAD) else outputs) / lanes / 2

    def forms(self):
        """For each method that applies: the method, its points down and across, and its stored slots for each tap."""
        cdef double taps = filter_taps(&self.problem)
        return [
            (self.smallest[i].method, self.smallest[i].axes[HEIGHT].points, self.smallest[i].axes[WIDTH].points,
             stored_count(&self.smallest[i]) / taps)
            for i in range(self.count)
        ]

    def cycles(self, int index):
        """Of one form, with its best box."""
        cdef Scheme best
        return self.try_boxes(self.smallest[index], INFINITY, &best)

    def best(self, allowed):
        """The cheapest scheme of the forms at the `allowed` indices. Its cycles are infinite if none fits in memory."""
        cdef Scheme best = self.smallest[0], winner = best
        cdef double cycles, fewest = INFINITY
        cdef int index
        for least, index in sorted([(self.least_cycles(&self.smallest[index]), index) for index in allowed]):
            if LEAST_OVERHEAD * least < fewest:
                cycles = self.try_boxes(self.smallest[index], fewest, &best)
                if cycles < fewest:
                    fewest, winner = cycles, self.smallest[index]
        if fewest < INFINITY and winner.method in (DIRECT, DOTS, WINOGRAD):
            for index in range(1, 4):
                winner.task_outputs = self.task_outputs(TASK_OUTPUTS[index], self.target.panel)
                fewest = self.try_boxes(winner, fewest, &best)
        return self.described(best) | {"cycles": fewest}

    def grown(self, int index, int steps):
        """The scheme of one form, with its box grown by so many steps or as far as it goes."""
        cdef Scheme scheme = self.smallest[index]
        while steps and self.grow(&scheme):
            steps -= 1
        return self.described(scheme)

    def filled(self, int index, double rows, double most_bytes):
        """One form with a staged box, grown until its product has so many rows, or it is that large."""
        cdef Scheme scheme = self.smallest[index]
        cdef Estimate cost = estimate(&self.problem, &self.target, &self.prices, &scheme)
        while cost.rows < rows and cost.scratch_bytes < most_bytes and self.grow(&scheme):
            cost = estimate(&self.problem, &self.target, &self.prices, &scheme)
        return self.described(scheme, True)

    cdef dict described(self, Scheme scheme, bint must_stage=False):
        cdef Estimate cost = estimate(&self.problem, &self.target, &self.prices, &scheme)
        cdef bint in_place = reads_in_place(&self.problem, &scheme) and not must_stage
        cdef int axis
        for axis in range(AXES if in_place else 0):
            set_staging(&scheme.axes[axis], 1, 0, scheme.axes[axis].window.size, 1)
        if cost.scratch_bytes < 2.0**60:  # or else the pitches would overflow
            set_pitches(&scheme)
        cdef dict fields = scheme
        return fields | {"cycles": cost.cycles, "scratch_bytes": cost.scratch_bytes, "chunk": cost.chunk,
                         "needed_share": needed_share(&scheme.axes[HEIGHT]) * needed_share(&scheme.axes[WIDTH]),
                         "packs_in_task": packs_in_task(&self.problem, &self.target, &scheme),
                         "reads_in_place": in_place,
                         "writes_in_place": writes_in_place(&self.problem, &self.target, &scheme)}


cdef inline Py_ssize_t next_size(Py_ssize_t count, Py_ssize_t total) noexcept:
    """About a third more, and such that `total` divides evenly."""
    return max(ceil_div(total, max(min(ceil_div(total, count + ceil_div(count, 3)), ceil_div(total, count) - 1), 1)),
               count + 1)


most_scratch = MOST_SCRATCH
