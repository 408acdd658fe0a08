# How all threads share one step over a band of long lines. Each takes a part of the places, with totals of its own.
from libc.math cimport INFINITY
from libc.string cimport memset

from common.regions cimport Regions, regions_at
from common.tasks cimport TaskRunner, Worker
from common.vector cimport out_of_line
from lines.bands cimport Band, LinePlan, StagedBox, emit_box, line_room, open_box, take_staging
from lines.matrix cimport Matrix, merged, run_step
from lines.steps cimport HIGHEST, Step, count_totals, reads_dy, writes

cdef struct SharedStep:
    const Band* band
    Step step


cdef inline out_of_line start_totals(const Band* band, Matrix* m, Step step) noexcept nogil:
    cdef Py_ssize_t i, lines = band.lines
    cdef double* first = m.first
    if count_totals(step):
        for i in range(lines):
            first[i] = -INFINITY if step == HIGHEST else 0
    if count_totals(step) == 2:
        memset(m.second, 0, lines * sizeof(double))


cdef inline double* totals_of_part(const Band* band, Py_ssize_t part) noexcept nogil:
    return band.part_totals + 2 * part * line_room(band.job.plan)


cdef inline void part_task(const void* context, Py_ssize_t part, Worker* worker) noexcept nogil:
    cdef const Band* band = (<const SharedStep*>context).band
    cdef Step step = (<const SharedStep*>context).step
    cdef const LinePlan* plan = band.job.plan
    cdef Py_ssize_t box, place, places, boxes = plan.length // plan.box_length, first = part * boxes // plan.parts
    cdef Matrix m = band.matrix
    cdef Regions regions = regions_at(worker.scratch)
    cdef StagedBox staging = take_staging(&regions, plan)
    m.first = totals_of_part(band, part)
    m.second = m.first + line_room(plan)
    start_totals(band, &m, step)
    for box in range(first, (part + 1) * boxes // plan.parts):
        place = box * plan.box_length
        places = plan.box_length if box + 1 < boxes else plan.length - place
        m.scale.values = band.job.scale.values + place * m.scale.step
        m.bias.values = band.job.bias.values + place * m.bias.step
        open_box(band, place, places, reads_dy(step), staging, &m)
        run_step(&m, step, False)
        if band.staged and writes(step):
            emit_box(band, place, places, staging)


cdef inline int share_step(const Band* band, Step step, TaskRunner run_tasks) except -1:
    cdef const LinePlan* plan = band.job.plan
    cdef SharedStep shared = SharedStep(band=band, step=step)
    cdef Regions regions = regions_at(NULL)
    take_staging(&regions, plan)
    return run_tasks(part_task, &shared, plan.parts, regions.scratch, plan.threaded)


cdef inline void merge_parts(const Band* band, Step step) noexcept nogil:
    """Add the totals of the parts to the band's, in order."""
    cdef double* first = band.matrix.first
    cdef double* second = band.matrix.second
    cdef Py_ssize_t part, i, room = line_room(band.job.plan)
    cdef const double* totals
    for part in range(band.job.plan.parts):
        totals = totals_of_part(band, part)
        for i in range(band.lines):
            first[i] = merged(first[i], totals[i], step)
        if count_totals(step) == 2:
            for i in range(band.lines):
                second[i] += totals[room + i]
