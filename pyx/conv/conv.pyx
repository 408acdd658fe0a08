"""Convolution's driver, which knows no method but by its record. docs/architecture.md traces a call.

A task is a range of output channels of one box. A thread enters a box once for all the tasks of it that it takes in a
row. Every array is dense, and the tables fit the plan.
"""
from libc.math cimport INFINITY

from common.integers cimport ceil_div
from common.scratch cimport reserve
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, real
from conv.box cimport box_count, locate_box, start_plan
from conv.cost cimport Prices, Setting
from conv.fold cimport FoldPlan, run_fold
from conv.gradient.all cimport GRADIENT_METHOD_COUNT, list_gradient_methods
from conv.gradient.method cimport GradientChoice, GradientJob, GradientMethod, GradientPlan, Offers, is_finite
from conv.method cimport Method, Proposal
from conv.methods.all cimport METHOD_COUNT, list_methods
from conv.plan cimport ConvBox, ConvJob, Plan, new_table
from conv.problem cimport AXES, HEIGHT, WIDTH, Problem
from conv.scatter cimport ScatterJob, ScatterPlan, prepare_scatter, scatter_task
from conv.scheme cimport Scheme, box_length, fit_task_outputs
from conv.search cimport MOST_SCRATCH, Choice, grow, new_choice, try_boxes
from conv.sharing cimport share_out
from product.engine cimport Engine, cells_for, engine_in, rounds

cdef double LEAST_OVERHEAD = 1.1  # of any scheme, over its multiplications
cdef tuple OTHER_TASK_OUTPUTS = (16, 64, 160)  # that are tried for the best method

cdef TaskRunner run_tasks = import_task_runner()
cdef Method[METHOD_COUNT] methods
cdef GradientMethod[GRADIENT_METHOD_COUNT] gradient_methods
list_methods(methods)
list_gradient_methods(gradient_methods)
lanes, most_scratch = LANES, MOST_SCRATCH

cdef struct Candidate:
    const Method* method
    Proposal proposal

cdef struct Call:
    ConvJob job
    const Method* method
    Py_ssize_t tasks_in_box
    Py_ssize_t box  # the region that holds the thread's ConvBox


cdef str describe(const char* method, const Plan* plan):
    cdef const Scheme* scheme = &plan.scheme
    points = [scheme.axes[a].points for a in range(AXES) if scheme.axes[a].points > 1]
    box = [box_length(&scheme.axes[a]) for a in range(AXES)]
    at_points = f" at {'x'.join(map(str, points))} points" if points else ""
    in_type = f" in {plan.engine.name.decode()}" if rounds(plan.engine) else ""
    return f"{method.decode()}{at_points}{in_type}, boxes of {'x'.join(map(str, box))}"


cdef tuple form_of(const Method* method, const Scheme* scheme, const Engine* engine):
    """The way that a scheme packs the weights. An axis of one tap plays no part, as the front end may move it."""
    points = [scheme.axes[a].points for a in (HEIGHT, WIDTH) if scheme.axes[a].window.kernel > 1]
    return engine.name.decode(), method.form.decode(), tuple(points)


cdef class Search:
    """The schemes for one problem. A candidate is a method's proposal, and is known by its index."""

    cdef Setting setting
    cdef list tables
    cdef Candidate* candidates
    cdef int count

    def __init__(self, Problem problem, Prices prices, engine, float_engine):
        cdef int index, variant, most = 0
        self.setting = Setting(problem=problem, price=prices, engine=engine_in(engine),
                               float_engine=engine_in(float_engine))
        for index in range(METHOD_COUNT):
            most += methods[index].variants
        self.tables = []
        self.candidates = <Candidate*>new_table(self.tables, most * sizeof(Candidate))
        for index in range(METHOD_COUNT):
            if rounds(self.setting.engine) and not methods[index].can_round:
                continue
            for variant in range(methods[index].variants):
                if methods[index].propose(&self.setting, variant, &self.candidates[self.count].proposal):
                    self.candidates[self.count].method = &methods[index]
                    self.count += 1

    cdef Choice smallest(self, int index) noexcept:
        return new_choice(&self.setting, self.candidates[index].method, &self.candidates[index].proposal.scheme)

    def forms(self):
        """For each candidate: its form, the size of that over the weight's, and whether it may refuse weights."""
        cdef const Candidate* each
        cdef const Engine* engine = self.setting.engine
        cdef Py_ssize_t channels = self.setting.problem.channels
        cdef double cells_for_a_term = <double>cells_for(engine.format_for(channels), channels) / channels
        forms = []
        for index in range(self.count):
            each = &self.candidates[<int>index]
            form = form_of(each.method, &each.proposal.scheme, engine)
            forms.append((form, each.proposal.packed_size * cells_for_a_term, each.method.refuses != NULL))
        return forms

    def cycles(self, int index):
        """Of one candidate, with its best box."""
        cdef Choice best
        best.cycles = INFINITY
        try_boxes(&self.setting, self.smallest(index), &best)
        return best.cycles

    def best(self, allowed):
        """The cheapest scheme of the candidates at the `allowed` indices, or None if none fits in memory."""
        cdef Choice best, start
        cdef double fewest
        cdef int index, winner = 0
        best.cycles = INFINITY
        for least, index in sorted([(self.candidates[index].proposal.least_cycles, index) for index in allowed]):
            fewest = best.cycles
            if LEAST_OVERHEAD * least / self.setting.engine.speed < fewest:
                try_boxes(&self.setting, self.smallest(index), &best)
            if best.cycles < fewest:
                winner = index
        if best.cycles == INFINITY:
            return None
        start = self.smallest(winner)
        if start.method.has_panels:
            for outputs in OTHER_TASK_OUTPUTS:
                start.scheme.task_outputs = fit_task_outputs(&self.setting.problem, outputs, self.setting.engine.panel)
                try_boxes(&self.setting, new_choice(&self.setting, start.method, &start.scheme), &best)
        return Conv.of(&self.setting, &best, &self.candidates[winner].proposal.scheme)

    def grown(self, int index, int steps):
        """One candidate, with its box grown by so many steps or as far as it goes."""
        cdef Choice choice = self.smallest(index)
        while steps and grow(&self.setting, &choice):
            steps -= 1
        return Conv.of(&self.setting, &choice, &self.candidates[index].proposal.scheme)


cdef void conv_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Call* call = <const Call*>context
    cdef const Plan* plan = call.job.plan
    cdef ConvBox* box = <ConvBox*>(worker.scratch + call.box)
    cdef Py_ssize_t number = index // call.tasks_in_box, within = index % call.tasks_in_box * plan.scheme.task_outputs
    if worker.memo != number:
        box.is_threads_first = worker.memo < 0
        worker.memo = number
        locate_box(plan, number, box)
        if call.method.enter_box:
            call.method.enter_box(&call.job, box, worker.scratch)
    cdef Py_ssize_t count = min(plan.scheme.task_outputs, box.groups * plan.problem.outputs - within)
    call.method.compute(&call.job, box, box.group * plan.problem.outputs + within, count, worker.scratch)


cdef class Shareable:
    """A plan whose tasks can be cut smaller, to suit a number of threads."""

    cdef dict by_threads  # None stands for itself, as a reference would make a cycle
    cdef public bint threaded

    def __cinit__(self):
        self.by_threads = {}

    def for_threads(self, threads, /):
        """One that gives the same bits, with tasks to suit so many threads. A layer's packed weights serve both."""
        if not self.threaded:
            return self
        if threads not in self.by_threads:
            self.by_threads[threads] = self.shared_out(threads)
        return self.by_threads[threads] or self

    cdef Shareable shared_out(self, int threads):
        """None if the tasks suit so many threads already."""
        return None


cdef class Conv(Shareable):
    """One scheme, ready to run."""

    cdef Setting setting
    cdef Choice choice
    cdef Scheme smallest  # from which its box grew
    cdef Plan plan
    cdef const Method* method
    cdef list tables
    cdef Py_ssize_t box, tasks_in_box
    cdef readonly Py_ssize_t tasks
    cdef readonly double cycles, scratch_bytes  # estimates
    cdef readonly Py_ssize_t packed_bytes
    cdef readonly tuple form

    @staticmethod
    cdef Conv of(const Setting* setting, const Choice* choice, const Scheme* smallest):
        cdef Conv conv = Conv.__new__(Conv)
        conv.setting, conv.method, conv.tables = setting[0], choice.method, []
        conv.choice, conv.smallest = choice[0], smallest[0]
        conv.cycles, conv.scratch_bytes = choice.cycles, choice.scratch_bytes
        conv.threaded = choice.cycles > setting.price.threaded_cycles
        conv.form = form_of(choice.method, &choice.scheme, setting.engine)
        start_plan(&conv.plan, setting, &choice.scheme)
        conv.box = reserve(&conv.plan.scratch, sizeof(ConvBox))
        conv.tasks_in_box = ceil_div(choice.scheme.box_groups * setting.problem.outputs, choice.scheme.task_outputs)
        conv.tasks = box_count(&conv.plan) * conv.tasks_in_box
        conv.method.prepare(&conv.plan, setting, conv.tables)
        conv.packed_bytes = conv.plan.packed_bytes
        return conv

    def __str__(self):
        return describe(self.method.name, &self.plan)

    cdef Shareable shared_out(self, int threads):
        cdef Choice choice = self.choice
        share_out(&self.setting, self.smallest, threads, &choice)
        if choice.boxes == self.choice.boxes and choice.tasks_in_box == self.choice.tasks_in_box:
            return None
        cdef Conv conv = Conv.of(&self.setting, &choice, &self.smallest)
        conv.threaded = True
        return conv

    def refuses(self, weight, /):
        return self.method.refuses != NULL and self.method.refuses(&self.plan.problem, address(weight))

    def pack(self, weight, scale, packed, /):
        """Write `packed_bytes`, and tell whether the method takes these weights."""
        cdef ConvJob job = ConvJob(plan=&self.plan, x=NULL, weight=address(weight), packed=<char*>address(packed),
                                   scale=<real*>address(scale), bias=NULL, residual=NULL, y=NULL)
        return not self.method.pack or self.method.pack(&job, &self.setting, run_tasks)

    def __call__(self, x, weight, packed, scale, bias, residual, y, /):
        cdef Call call
        call.job = ConvJob(plan=&self.plan, x=address(x), weight=address(weight), packed=<char*>address(packed),
                           scale=<real*>address(scale), bias=<real*>address(bias), residual=address(residual),
                           y=address(y))
        call.method, call.box, call.tasks_in_box = self.method, self.box, self.tasks_in_box
        run_tasks(conv_task, &call, self.tasks, self.plan.scratch, self.threaded)


cdef class WeightGradient(Shareable):
    """The cheapest scheme for the weight's gradient, or the one that is offered as number `wanted`."""

    cdef Setting setting
    cdef GradientPlan plan
    cdef list tables
    cdef readonly Py_ssize_t offers, tasks, work_bytes
    cdef readonly double cycles

    def __init__(self, Search search, bint may_refuse, Py_ssize_t wanted=-1):
        cdef const Setting* setting = &search.setting
        cdef Offers offers
        cdef int index
        offers.count, offers.wanted, offers.kept.cycles = 0, wanted, INFINITY
        for index in range(GRADIENT_METHOD_COUNT):
            offers.method = &gradient_methods[index]
            if rounds(setting.engine) and not offers.method.can_round:
                continue
            if may_refuse or not offers.method.may_refuse:
                offers.method.offer(setting, &offers)
            if offers.count and offers.method.is_decisive and wanted < 0:
                break
        if not offers.kept.cycles < INFINITY:
            raise IndexError(f"there are only {offers.count} offers")
        self.offers = offers.count
        self.prepare(setting[0], offers.kept)

    cdef prepare(self, Setting setting, GradientChoice choice):
        cdef GradientPlan* plan = &self.plan
        self.setting, self.tables = setting, []
        plan.problem, plan.choice = setting.problem, choice
        self.threaded = plan.threaded = choice.cycles > setting.price.threaded_cycles
        setting.problem = plan.choice.staged
        start_plan(&plan.boxes, &setting, &plan.choice.scheme)
        plan.choice.method.prepare(plan, &setting, self.tables)
        self.work_bytes = plan.work_bytes
        self.tasks, self.cycles = plan.choice.patches * plan.choice.parts, plan.choice.cycles

    def __str__(self):
        return describe(self.plan.choice.method.name, &self.plan.boxes)

    cdef Shareable shared_out(self, int threads):
        cdef GradientChoice choice = self.plan.choice
        if choice.method.share_out:
            choice.method.share_out(&self.setting, threads, &choice)
        if choice.patches == self.plan.choice.patches:
            return None
        cdef WeightGradient gradient = WeightGradient.__new__(WeightGradient)
        gradient.prepare(self.setting, choice)
        return gradient

    def __call__(self, x, dy, dweight, work, /):
        """Tell whether the result can be trusted. `work` has `work_bytes`."""
        cdef GradientJob job = GradientJob(plan=&self.plan, x=address(x), dy=address(dy),
                                           dweight=<real*>address(dweight), work=<char*>address(work))
        if not self.plan.choice.method.run(&job, run_tasks):
            return False
        return not rounds(self.plan.boxes.engine) or is_finite(&job)  # rounding spreads a NaN through its gain


cdef class Scatter:
    """The adjoint of the search's problem."""

    cdef ScatterPlan plan
    cdef readonly Py_ssize_t tasks

    def __init__(self, Search search):
        prepare_scatter(&self.plan, &search.setting)
        self.tasks = box_count(&self.plan.result)

    def __str__(self):
        return describe(b"product and scatter", &self.plan.result)

    def __call__(self, dy, weight, bias, residual, dx, /):
        cdef ScatterJob job
        job.plan = &self.plan
        job.result = ConvJob(plan=&self.plan.result, x=address(dy), weight=address(weight), packed=NULL, scale=NULL,
                             bias=<real*>address(bias), residual=address(residual), y=address(dx))
        run_tasks(scatter_task, &job, self.tasks, self.plan.result.scratch, self.plan.threaded)


def fold_padding(FoldPlan plan, padded, folded, /):
    run_fold(&plan, address(padded), address(folded), run_tasks)
