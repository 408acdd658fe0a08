"""Softmax, layer and RMS norm, and their gradients.

Each is a recipe: steps over a band of lines, with arithmetic between them.
One task takes a small band through a whole recipe while it is in cache. For long lines the calling thread follows the
recipe, and all threads share each step.
"""
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.math cimport INFINITY, sqrt
from libc.string cimport memcpy, memset

from common.elementary cimport v_log
from common.integers cimport ceil_div
from common.regions cimport Regions, regions_at
from common.scratch cimport Scratch
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, real, v_all, v_load, v_store
from lines.bands cimport (Band, LineJob, LinePlan, StagedBox, choose_band, count_bands, emit_box, fill, line_room,
                          open_box, start_bands, take_staging, take_tables)
from lines.matrix cimport SHORT_COLUMN, LineTables, Matrix, PlaceTable, run_short_columns, run_step, set_gradient_terms
from lines.moments cimport as_channels, rescued_gain, standardise_by_stats, write_stats
from lines.parts cimport merge_parts, share_step, start_totals
from lines.steps cimport (DOT, DY_SUM, EXPONENTIATE, EXP_SUM, HIGHEST, LOG_SOFTMAX_GRADIENT, MOMENTS, MULTIPLY,
                          NORMALISE, NORM_GRADIENT, NORM_SUMS, SCALE, SOFTMAX_GRADIENT, SQUARES, SUBTRACT, Step,
                          count_totals, writes)
from norm.box cimport NormArrays, NormBox, NormTable
from norm.channels cimport LEAST_VARIANCE, Moments, find_moments, finish_moments, guess_shifts, take_doubles

ctypedef int (*Recipe)(Band* band) except -1 nogil

cdef struct RecipeCall:
    const LineJob* job
    Recipe recipe

lanes = LANES
cdef TaskRunner run_tasks = import_task_runner()
cdef real[LANES] ALL_ONE, ALL_ZERO
v_store(ALL_ONE, v_all(1))
v_store(ALL_ZERO, v_all(0))


cdef int take_step(Band* band, Step step) except -1 nogil:
    """The step's totals are left in the band's matrix. What the step writes is the next step's x."""
    cdef Matrix m = band.matrix
    start_totals(band, &m, step)
    if not band.job.plan.parts:
        run_step(&m, step, False)
    else:
        with gil:
            share_step(band, step, run_tasks)
        if count_totals(step):
            merge_parts(band, step)
    if writes(step):
        band.matrix.x, band.source = m.y, band.job.y
    return 0


cdef void keep(const Band* band, const double* totals, real* table) noexcept nogil:
    cdef Py_ssize_t i, lines = band.lines
    for i in range(lines):
        table[i] = totals[i]


cdef int sum_exponentials(Band* band, Step step) except -1 nogil:
    """Set each line's shift to its maximum, so that nothing overflows, and its gain to one over its sum."""
    cdef real* gain = band.matrix.lines.gain
    cdef const double* sums = band.matrix.first
    cdef Py_ssize_t i, lines = band.lines
    take_step(band, HIGHEST)
    keep(band, band.matrix.first, band.matrix.lines.shift)
    take_step(band, step)
    for i in range(lines):
        gain[i] = <real>1 / <real>sums[i]
    return 0


cdef int softmax(Band* band) except -1 nogil:
    sum_exponentials(band, EXPONENTIATE)
    return take_step(band, MULTIPLY)


cdef int log_softmax(Band* band) except -1 nogil:
    cdef real* offset = band.matrix.lines.offset
    cdef Py_ssize_t i, lines = band.lines
    sum_exponentials(band, EXP_SUM)
    fill(band, offset, 1)
    keep(band, band.matrix.first, offset)
    for i from 0 <= i < lines by LANES:
        v_store(offset + i, v_log(v_load(offset + i)))
    return take_step(band, SUBTRACT)


cdef int take_gradient_steps(Band* band, Step sums, Step gradient) except -1 nogil:
    """Totals of each line, and then the gradient that they give, if that is wanted."""
    cdef Py_ssize_t line, lines = band.lines
    cdef double share = 1.0 / band.job.plan.length
    if band.job.y and not (band.matrix.by_column or band.job.plan.parts):
        start_totals(band, &band.matrix, sums)
        run_step(&band.matrix, sums, True)
        return 0
    if sums == DOT and band.job.plan.length <= SHORT_COLUMN and not band.job.plan.parts:
        run_short_columns(band.matrix)
        return 0
    take_step(band, sums)
    cdef Matrix m = band.matrix  # a copy, which no store can reach, so that the loop is vectorised
    for line in range(lines):
        set_gradient_terms(&m, line, share, sums)
    return take_step(band, gradient) if band.job.y else 0


cdef int softmax_gradient(Band* band) except -1 nogil:
    if band.job.from_result:
        fill(band, band.matrix.lines.gain, 1)
    else:
        sum_exponentials(band, EXPONENTIATE)
    return take_gradient_steps(band, DOT, SOFTMAX_GRADIENT)


cdef int log_softmax_gradient(Band* band) except -1 nogil:
    cdef real* gain = band.matrix.lines.gain
    cdef const double* sums = band.matrix.first
    cdef Py_ssize_t i, lines = band.lines
    if band.job.from_result:
        fill(band, band.matrix.lines.shift, 0)
        fill(band, band.matrix.lines.gain, 1)
    else:
        sum_exponentials(band, EXP_SUM)
    take_step(band, DY_SUM)
    for i in range(lines):
        gain[i] *= <real>sums[i]
    return take_step(band, LOG_SOFTMAX_GRADIENT)


cdef int standardise(Band* band) except -1 nogil:
    """Find each line's moments as the other norms do, and the terms that standardise it."""
    cdef LineTables terms = band.matrix.lines
    cdef Moments moments = band.moments
    cdef NormTable sums = NormTable(shift=terms.shift, gain=NULL, bias=NULL, sum=band.matrix.first,
                                    squares=band.matrix.second)
    cdef NormArrays arrays
    cdef NormBox box = as_channels(band, &arrays)
    cdef Py_ssize_t i, lines = box.channels
    cdef double offset, gain
    guess_shifts(&arrays, &box, terms.shift)
    take_step(band, MOMENTS)
    if not find_moments(&box, sums, moments, False):
        take_step(band, MOMENTS)
        find_moments(&box, sums, moments, True)
    finish_moments(&arrays, &box, band.job.epsilon, moments, terms.shift)
    for i in range(lines):
        offset, gain = moments.offset[i], moments.gain[i]
        terms.gain[i] = gain
        terms.offset[i] = -offset * (gain if offset else 0)  # the gain may be infinite
        terms.invstd[i] = 0 if moments.invstd[i] == INFINITY else moments.invstd[i]  # a constant line, with no epsilon
    for i in range(lines, band.lines):  # padding
        terms.shift[i] = terms.gain[i] = terms.offset[i] = terms.invstd[i] = 0
    return 0


cdef int standardise_about_zero(Band* band) except -1 nogil:
    cdef LineTables terms = band.matrix.lines
    cdef const double* squares = band.matrix.first
    cdef NormArrays arrays
    cdef Py_ssize_t i, lines = as_channels(band, &arrays).channels
    cdef double share = 1.0 / band.job.plan.length, epsilon = band.job.epsilon
    fill(band, terms.shift, 0)
    fill(band, terms.gain, 0)
    fill(band, terms.offset, 0)
    take_step(band, SQUARES)
    for i in range(lines):
        terms.gain[i] = 1 / sqrt(squares[i] * share + epsilon)
    for i in range(lines):
        if not LEAST_VARIANCE < squares[i] * share + epsilon < INFINITY:
            terms.gain[i] = rescued_gain(band, i)
    memcpy(terms.invstd, terms.gain, band.lines * sizeof(real))
    return 0


cdef int layer_norm(Band* band) except -1 nogil:
    standardise(band)
    if band.job.mean:
        write_stats(band)
    return take_step(band, NORMALISE)


cdef int layer_norm_gradient(Band* band) except -1 nogil:
    if not (band.job.mean and standardise_by_stats(band)):
        standardise(band)
    return take_gradient_steps(band, NORM_SUMS, NORM_GRADIENT)


cdef int rms_norm(Band* band) except -1 nogil:
    standardise_about_zero(band)
    return take_step(band, SCALE)


cdef int rms_norm_gradient(Band* band) except -1 nogil:
    standardise_about_zero(band)
    return take_gradient_steps(band, NORM_SUMS, NORM_GRADIENT)


cdef void start_parameter_sums(Band* band, Py_ssize_t task) noexcept nogil:
    cdef Py_ssize_t size = 2 * band.job.plan.length
    band.parameter_sums = NULL
    if band.job.parameter_sums:
        band.parameter_sums = band.job.parameter_sums + task * size
        memset(band.parameter_sums, 0, size * sizeof(double))


cdef Scratch bands_scratch(const LinePlan* plan) noexcept:
    """That of `bands_task`."""
    cdef Regions regions = regions_at(NULL)
    cdef Band unused
    take_staging(&regions, plan)
    take_tables(&unused, &regions, plan)
    return regions.scratch


cdef void bands_task(const void* context, Py_ssize_t task, Worker* worker) noexcept nogil:
    cdef const LineJob* job = (<const RecipeCall*>context).job
    cdef const LinePlan* plan = job.plan
    cdef Regions regions = regions_at(worker.scratch)
    cdef StagedBox staging = take_staging(&regions, plan)
    cdef Py_ssize_t index
    cdef Band band
    start_bands(&band, job, &regions)
    start_parameter_sums(&band, task)
    for index in range(task * plan.task_bands, min((task + 1) * plan.task_bands, count_bands(plan))):
        choose_band(&band, index)
        open_box(&band, 0, plan.length, job.dy != NULL, staging, &band.matrix)
        (<const RecipeCall*>context).recipe(&band)
        if band.staged and job.y:
            emit_box(&band, 0, plan.length, staging)


cdef Py_ssize_t count_tasks(const LinePlan* plan) noexcept:
    return 1 if plan.parts else ceil_div(count_bands(plan), plan.task_bands)


cdef void* allocate(size_t size) except NULL:
    cdef void* memory = PyMem_Malloc(size)
    if not memory:
        raise MemoryError
    return memory


cdef void start_shared_bands(Band* band, const LineJob* job, Regions* regions) noexcept:
    start_bands(band, job, regions)
    band.part_totals = take_doubles(regions, 2 * job.plan.parts * line_room(job.plan))


cdef int run(const LineJob* job, Recipe recipe) except -1:
    cdef const LinePlan* plan = job.plan
    cdef RecipeCall call = RecipeCall(job=job, recipe=recipe)
    if not plan.parts:
        return run_tasks(bands_task, &call, count_tasks(plan), bands_scratch(plan), plan.threaded)

    cdef Py_ssize_t index
    cdef Band band
    cdef Regions regions = regions_at(NULL)
    memset(&band, 0, sizeof(band))
    start_shared_bands(&band, job, &regions)  # only to measure the tables
    cdef void* memory = allocate(regions.scratch.size)
    regions = regions_at(memory)
    start_shared_bands(&band, job, &regions)
    try:
        with nogil:
            start_parameter_sums(&band, 0)
            for index in range(count_bands(plan)):
                choose_band(&band, index)
                recipe(&band)
    finally:
        PyMem_Free(memory)
    return 0


cdef PlaceTable place_table(array, const real* otherwise) noexcept:
    if array is None:
        return PlaceTable(values=otherwise, step=0)
    return PlaceTable(values=<const real*>address(array), step=1)


cdef void add_up_tasks(double* sums, Py_ssize_t tasks, Py_ssize_t length, real* result) noexcept nogil:
    cdef Py_ssize_t task, i
    if result:
        for task in range(1, tasks):
            for i in range(length):
                sums[i] += sums[2 * task * length + i]
        for i in range(length):
            result[i] = sums[i]


cdef class Lines:
    cdef LinePlan plan

    def __init__(self, LinePlan plan):
        self.plan = plan

    @property
    def tasks(self):
        """That share the bands, or each step of one."""
        return self.plan.parts or count_tasks(&self.plan)

    cdef LineJob job(self, dy, x, y) noexcept:
        return LineJob(plan=&self.plan, x=address(x), dy=address(dy), y=address(y), scale=place_table(None, ALL_ONE),
                       bias=place_table(None, ALL_ZERO), epsilon=0, from_result=False, mean=NULL, var=NULL, invstd=NULL,
                       parameter_sums=NULL)

    def softmax(self, bint log, x, y, /):
        cdef LineJob job = self.job(None, x, y)
        run(&job, log_softmax if log else softmax)

    def softmax_gradient(self, bint log, bint from_result, dy, values, dx, /):
        cdef LineJob job = self.job(dy, values, dx)
        job.from_result = from_result
        run(&job, log_softmax_gradient if log else softmax_gradient)

    def layer_norm(self, x, scale, bias, double epsilon, y, stats, /):
        cdef LineJob job = self.job(None, x, y)
        job.scale = place_table(scale, ALL_ONE)
        job.bias = place_table(bias, ALL_ZERO)
        job.epsilon = epsilon
        if stats is not None:
            job.mean, job.var = <real*>address(stats.mean), <real*>address(stats.var)
            job.invstd = <real*>address(stats.invstd)
        run(&job, rms_norm if self.plan.about_zero else layer_norm)

    def layer_norm_gradient(self, dy, x, scale, double epsilon, mean, invstd, dx, dscale, dbias, /):
        cdef LineJob job = self.job(dy, x, dx)
        cdef Py_ssize_t tasks = count_tasks(&self.plan), length = self.plan.length
        cdef Recipe recipe = rms_norm_gradient if self.plan.about_zero else layer_norm_gradient
        job.scale, job.epsilon = place_table(scale, ALL_ONE), epsilon
        job.mean, job.invstd = <real*>address(mean), <real*>address(invstd)
        if dscale is None and dbias is None:
            run(&job, recipe)
            return
        job.parameter_sums = <double*>allocate(2 * tasks * length * sizeof(double))
        try:
            run(&job, recipe)
            add_up_tasks(job.parameter_sums, tasks, length, <real*>address(dscale))
            add_up_tasks(job.parameter_sums + length, tasks, length, <real*>address(dbias))
        finally:
            PyMem_Free(job.parameter_sums)
