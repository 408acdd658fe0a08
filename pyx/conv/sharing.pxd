# Suits a chosen scheme to the number of threads. Smaller boxes and narrower tasks change no sum, and no packed weight.
from libc.math cimport ceil, floor

from common.tasks cimport LEAST_SPEED_UP, PLENTY_OF_TASKS
from common.vector cimport CACHE_LINE, out_of_line, real
from conv.cost cimport Setting
from conv.scheme cimport Scheme
from conv.search cimport Choice, grow, new_choice

cdef enum:
    NARROWEST_TASK = CACHE_LINE // sizeof(real)  # output channels, so that two tasks do not write to one line
    TASK_CYCLES = 500  # to claim a task, and to start it with cold caches

cdef extern from *:
    const double STRAGGLING "0.25"  # the share of a task by which the last thread ends late, as speeds differ
    const double NARROW_SLOWDOWN "1.1"  # of a task that is less than a panel wide, beyond what its estimate says


cdef inline double boxes_entered(const Choice* choice, double tasks, int threads) noexcept nogil:
    """By a thread that takes so many tasks in a row."""
    cdef double boxes = choice.boxes, larger = max(boxes, threads), smaller = min(boxes, threads)
    if larger / smaller == floor(larger / smaller):  # then no thread's share straddles a box's edge
        return ceil(tasks / choice.tasks_in_box)
    return 1 + ceil((tasks - 1) / choice.tasks_in_box)


cdef inline double cycles_on(const Setting* setting, const Choice* choice, int threads) noexcept nogil:
    """Until the last thread ends. Its first box is a whole one, and the others are of the mean size."""
    cdef double all_tasks = choice.boxes * choice.tasks_in_box, tasks = ceil(all_tasks / threads)
    cdef double entered = boxes_entered(choice, tasks, threads)
    cdef double staging = choice.cost.staging * (1 + (entered - 1) * choice.mean_box)
    cdef double task = (choice.cost.summing + choice.reading / choice.boxes) / choice.tasks_in_box + TASK_CYCLES
    if choice.method.has_panels and choice.scheme.task_outputs < min(setting.engine.panel, setting.problem.outputs):
        task *= NARROW_SLOWDOWN
    cdef double packing = choice.cost.packing / threads
    if choice.cost.packs_in_task:
        packing = choice.cost.packing * tasks / all_tasks
    cdef double whole_tasks = 1 + (tasks - 1) * choice.mean_box + STRAGGLING
    return staging + task * whole_tasks + packing


cdef inline Py_ssize_t narrower(const Setting* setting, const Choice* choice) noexcept nogil:
    """The next fewer output channels for a task, or 0. They are whole panels, or else divide one."""
    cdef Py_ssize_t outputs = choice.scheme.task_outputs, panel = setting.engine.panel
    cdef bint weaves_phases = setting.problem.phases > 1 and not setting.problem.y_channels_last
    if weaves_phases or not choice.method.has_panels:
        return 0
    if outputs > panel:
        return max(outputs // 2 // panel, 1) * panel
    outputs = panel // 2 if outputs > panel // 2 else outputs // 2
    return outputs if outputs >= NARROWEST_TASK else 0


cdef inline out_of_line share_out(const Setting* setting, Scheme smallest, int threads, Choice* best) noexcept nogil:
    """Replace `best` if a box that is no larger, and grows from `smallest`, ends sooner on so many threads."""
    if threads == 1 or best.boxes * best.tasks_in_box >= PLENTY_OF_TASKS * threads:
        return
    cdef double fewest = cycles_on(setting, best, threads) / LEAST_SPEED_UP, cycles
    cdef double most_rows = best.rows, most_groups = best.scheme.box_groups
    cdef Choice choice
    if best.method.has_panels:
        smallest.task_outputs = best.scheme.task_outputs
    while smallest.task_outputs:
        choice = new_choice(setting, best.method, &smallest)
        smallest.task_outputs = narrower(setting, &choice)
        while choice.rows <= most_rows and choice.scheme.box_groups <= most_groups:
            cycles = cycles_on(setting, &choice, threads)
            if cycles < fewest:
                best[0], fewest = choice, cycles
            if not grow(setting, &choice):
                break
