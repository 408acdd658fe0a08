"""The resident thread team. A service thread opens one OpenMP region, whose members stay in it and wait for jobs.

A caller posts its job on a board, works on it too, and then waits for the tasks, never for the threads. So a member
that another library keeps off the cores delays nobody, where a region for each call would wait at its barrier.
OpenMP ties its pool to the thread that opens a region. As that is never a user's thread, a forked child inherits
no dead pool from ndnn, and ndnn's new service thread there meets none from another library.
"""
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from cpython.pythread cimport (WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock,
                               PyThread_type_lock)
from cython.parallel cimport parallel, threadid
from libc.string cimport memset

from common.integers cimport round_up
from common.scratch cimport REDZONE_BYTES, Scratch
from common.tasks cimport Task, TaskRunner, Worker
from runtime.spawn cimport MOST_THREADS, end_turn, room_for_threads, start_without_signals, take_turn

from os import fsencode

cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass
    int fegetenv(fenv_t* mode)
    int fesetenv(const fenv_t* mode)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void* prepare, void* parent, void (*child)() noexcept nogil)

cdef extern from "runtime/platform.h" nogil:
    bint HAS_OPENMP
    void ASAN_POISON_MEMORY_REGION(void* start, size_t size)
    void ASAN_UNPOISON_MEMORY_REGION(void* start, size_t size)
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_num_threads()
    int omp_get_proc_bind()
    double omp_get_wtime()
    int sched_yield()
    void spin_hint()
    int sched_getcpu()
    void leave_cpu(int cpu)
    void note_cpus_at_import()
    void take_process_cpus(int threads)
    Py_ssize_t atomic_read(Py_ssize_t* word)
    Py_ssize_t atomic_add(Py_ssize_t* word, Py_ssize_t value)  # these three give the old value
    Py_ssize_t atomic_and(Py_ssize_t* word, Py_ssize_t value)
    Py_ssize_t atomic_swap(Py_ssize_t* word, Py_ssize_t value)
    bint atomic_replace(Py_ssize_t* word, Py_ssize_t old, Py_ssize_t new)

cnp.import_array()

cdef enum:
    LINE = 64
    PAGE = 4096
    IDLE_ARENAS = 4
    BOARDS = 8  # so many callers have help at once; any more work alone
    OPEN = 1  # a board's state: this bit while its job has tasks left, plus a count of members at work
    ONE_MEMBER = 2

cdef double AWAKE_SECONDS = 200e-6  # a thread waits so long before it sleeps, as waking it takes tens of microseconds
# A thread that gives way may lose its CPU for a whole time slice. So a caller never does, and a member only after a
# gap that is longer than those between a network's calls.
cdef double MEMBER_SPIN_SECONDS = 30e-6

cdef struct Share:  # the tasks that one thread starts with
    Py_ssize_t next, stop  # its owner takes them from the front, and others from the back
    Py_ssize_t unclaimed
    char padding[2 * LINE - 24]

cdef struct Job:
    Task task
    const void* context
    int threads  # the caller has seat 0, and members have the others
    Share* shares
    char* scratch
    Py_ssize_t scratch_stride
    fenv_t float_mode  # the caller's rounding, and whether it flushes subnormals

cdef struct Bed:  # where one thread sleeps
    Py_ssize_t occupied
    PyThread_type_lock alarm

cdef struct Board:
    Py_ssize_t state
    const Job* job
    int threads, caller_cpu
    bint taken  # guarded by the GIL
    Bed bed  # the caller's
    char padding[LINE]

cdef struct Team:
    int size  # seats, the caller's included; 0 before the service thread starts
    int requested_size
    bint is_full  # the system had no room for the last request
    Py_ssize_t requests  # how often the team has been asked to grow
    Bed requester  # where the caller that asked waits
    Board[BOARDS] boards
    Bed[MOST_THREADS] beds

cdef Team team
cdef int wanted_threads = 1, openmp_default = 1
cdef size_t openmp_stack_bytes = 0  # or 0 for the system's default
cdef bytes own_file = fsencode(__file__)
cdef list idle_arenas = []  # fresh scratch costs more in page faults than many kernels take
has_openmp, most_threads = HAS_OPENMP, MOST_THREADS


cdef void work(const Job* job, int seat) noexcept nogil:
    """Do this seat's share, whose data is likely in its cache, and then help with the others.

    Neighbouring tasks often share what they stage, so it starts at the far end from their owner.
    """
    cdef Worker worker = Worker(scratch=job.scratch + seat * job.scratch_stride, memo=-1)
    cdef Share* share
    cdef Py_ssize_t index
    cdef int turn
    for turn in range(job.threads):
        share = &job.shares[(seat + turn) % job.threads]
        while atomic_add(&share.unclaimed, -1) > 0:
            if turn == 0:
                index = share.next
                share.next += 1
            else:
                index = atomic_add(&share.stop, -1) - 1
            job.task(job.context, index, &worker)


cdef bint make_bed(Bed* bed) noexcept:
    if not bed.alarm:
        bed.alarm = PyThread_allocate_lock()
        if bed.alarm:
            PyThread_acquire_lock(bed.alarm, WAIT_LOCK)
    return bed.alarm != NULL


cdef inline void wake(Bed* bed) noexcept nogil:
    if atomic_read(&bed.occupied) and atomic_swap(&bed.occupied, False):
        PyThread_release_lock(bed.alarm)


ctypedef bint (*Condition)(void* subject) noexcept nogil


cdef inline void wait_until(Condition holds, void* subject, Bed* bed, double spin_seconds) noexcept nogil:
    """Spin, then give way to other threads, then sleep. Whoever makes the condition hold must then call `wake`."""
    cdef double waited, start = omp_get_wtime()
    while not holds(subject):
        waited = omp_get_wtime() - start
        if waited < spin_seconds:
            spin_hint()
        elif waited < AWAKE_SECONDS:
            sched_yield()
        else:
            atomic_swap(&bed.occupied, True)
            if holds(subject):
                wake(bed)
            PyThread_acquire_lock(bed.alarm, WAIT_LOCK)
            start = omp_get_wtime()


cdef struct Member:
    int seat
    Py_ssize_t request  # for which its region was opened


cdef inline bint has_seat(Board* board, int seat) noexcept nogil:
    return atomic_read(&board.state) & OPEN and 0 < seat < board.threads


cdef bint is_called(void* subject) noexcept nogil:
    cdef Member* member = <Member*>subject
    cdef int index
    for index in range(BOARDS):
        if has_seat(&team.boards[index], member.seat):
            return True
    return atomic_read(&team.requests) != member.request


cdef void help_at(Board* board, int seat) noexcept nogil:
    cdef Py_ssize_t state = atomic_read(&board.state)
    if not (state & OPEN and atomic_replace(&board.state, state, state + ONE_MEMBER)):
        return
    if seat < board.threads:  # the job may be a newer one than was seen
        fesetenv(&board.job.float_mode)
        work(board.job, seat)
        atomic_and(&board.state, ~OPEN)
    if atomic_add(&board.state, -ONE_MEMBER) == ONE_MEMBER:
        wake(&board.bed)


cdef void be_member(int seat, Py_ssize_t request) noexcept nogil:
    cdef Member member = Member(seat=seat, request=request)
    cdef Board* board
    cdef int index
    while atomic_read(&team.requests) == request:
        wait_until(is_called, &member, &team.beds[seat], MEMBER_SPIN_SECONDS)
        for index in range(BOARDS):
            board = &team.boards[index]
            if has_seat(board, seat):
                leave_cpu(board.caller_cpu)  # woken there, it would take turns with the caller
                help_at(board, seat)


cdef int affordable_members(int present, int wanted) noexcept nogil:
    """How many threads the next region can have, if the last one had `present`. Both count the service thread."""
    cdef int reused = present
    if omp_get_proc_bind():  # threads that are tied to the wrong CPUs for the larger region are replaced
        reused = 1
    return max(present, reused + room_for_threads(wanted - reused, openmp_stack_bytes))


cdef void* serve(void* unused) noexcept nogil:
    """The service thread. It opens the region again whenever the team must grow."""
    # OMP_PROC_BIND ties a region's first thread to the main thread's CPU, so it then idles in the caller's seat.
    cdef int first_seat = 0 if omp_get_proc_bind() else 1
    cdef int members = 1
    cdef Py_ssize_t request
    take_process_cpus(wanted_threads)  # it began with those of a caller, which may be pinned
    while True:
        request = atomic_read(&team.requests)
        members = affordable_members(members, team.requested_size - first_seat)
        with parallel(num_threads=members):
            if threadid() == 0:
                team.size = first_seat + omp_get_num_threads()
                PyThread_release_lock(team.requester.alarm)
            be_member(first_seat + threadid(), request)
        members = team.size - first_seat


cdef void grow_team(int size) noexcept:
    """If the system has no room for that size, callers work with the team that there is.

    This keeps the GIL until the threads exist, so that Python code does not take the room that was found for them.
    """
    cdef int seat, before = team.size
    if not make_bed(&team.requester):
        return
    for seat in range(size):
        if not make_bed(&team.beds[seat]):
            return
    cdef int turn = take_turn(own_file)
    team.requested_size = size
    atomic_add(&team.requests, 1)
    for seat in range(before):
        wake(&team.beds[seat])
    if before > 0 or start_without_signals(serve):
        PyThread_acquire_lock(team.requester.alarm, WAIT_LOCK)
    end_turn(turn)
    team.is_full = team.size < size


cdef Board* take_board() noexcept:
    cdef int index
    for index in range(BOARDS):
        if not team.boards[index].taken and make_bed(&team.boards[index].bed):
            team.boards[index].taken = True
            return &team.boards[index]
    return NULL


cdef bint is_finished(void* board) noexcept nogil:
    return not atomic_read(&(<Board*>board).state)


cdef void run_job(Job* job) noexcept:
    cdef Board* board = take_board() if job.threads > 1 else NULL
    cdef int seat
    if not board:
        with nogil:
            work(job, 0)
        return
    if job.threads > team.size and not team.is_full:
        grow_team(job.threads)
    with nogil:
        fegetenv(&job.float_mode)
        board.job = job
        board.threads = job.threads
        board.caller_cpu = sched_getcpu()
        atomic_swap(&board.state, OPEN)
        for seat in range(1, job.threads):
            wake(&team.beds[seat])
        work(job, 0)
        atomic_and(&board.state, ~OPEN)
        wait_until(is_finished, board, &board.bed, AWAKE_SECONDS)
    board.taken = False


cdef void forget_team() noexcept nogil:
    """A forked child has none of the threads, so its first large call starts a team of its own."""
    memset(&team, 0, sizeof(team))


def cpu_count():
    """The CPUs that affinity allows. OpenMP remembers them, though OMP_PROC_BIND has tied this thread to one."""
    return omp_get_num_procs()


def describe_openmp(int default_threads, size_t stack_bytes):
    """Its settings, which it has no functions to tell."""
    global openmp_default, openmp_stack_bytes
    openmp_default = default_threads
    openmp_stack_bytes = stack_bytes


def set_thread_count(int wanted):
    global wanted_threads
    wanted_threads = wanted if HAS_OPENMP else 1
    team.is_full = False  # there may be room by now


cpdef int thread_count() noexcept:
    cdef int count = wanted_threads
    cdef int limit = omp_get_max_threads()  # threadpoolctl lowers this for the calling thread
    if limit != openmp_default:
        count = min(count, limit)
    if team.is_full:
        count = min(count, max(team.size, 1))
    return count


cdef cnp.ndarray take_arena(cnp.npy_intp size):
    cdef cnp.ndarray arena = idle_arenas.pop() if idle_arenas else None
    if arena is not None and cnp.PyArray_DIM(arena, 0) >= size:
        return arena
    arena = None  # freed before its successor is allocated
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)


cdef void poison_gaps(const Scratch* scratch, char* start, Py_ssize_t room) noexcept:
    """Have AddressSanitizer report any access between one thread's regions, or after them."""
    cdef int region
    for region in range(scratch.regions):
        ASAN_POISON_MEMORY_REGION(start + scratch.region_ends[region], REDZONE_BYTES)
    ASAN_POISON_MEMORY_REGION(start + scratch.size, room - scratch.size)


cdef int run_tasks(Task task, const void* context, Py_ssize_t count, Scratch scratch, bint threaded) except -1:
    cdef int seat, threads = min(thread_count(), count) if threaded and count > 1 else 1
    cdef Py_ssize_t header = threads * sizeof(Share) + PAGE
    cdef cnp.ndarray arena = take_arena(header + threads * (scratch.size + PAGE))
    cdef Job job
    cdef Share* share
    job.task, job.context, job.threads = task, context, threads
    job.scratch = <char*>round_up(<Py_ssize_t>cnp.PyArray_DATA(arena), PAGE)
    job.scratch_stride = (cnp.PyArray_DIM(arena, 0) - header) // threads // PAGE * PAGE
    job.shares = <Share*>(job.scratch + threads * job.scratch_stride)
    for seat in range(threads):
        share = &job.shares[seat]
        share.next = count * seat // threads
        share.stop = count * (seat + 1) // threads
        share.unclaimed = share.stop - share.next
        poison_gaps(&scratch, job.scratch + seat * job.scratch_stride, job.scratch_stride)
    run_job(&job)
    ASAN_UNPOISON_MEMORY_REGION(job.scratch, threads * job.scratch_stride)
    if len(idle_arenas) < IDLE_ARENAS:
        idle_arenas.append(arena)
    return 0


note_cpus_at_import()
pthread_atfork(NULL, NULL, forget_team)
cdef TaskRunner runner = run_tasks
task_runner = PyCapsule_New(<void*>runner, "ndnn._cpu.compiled.threads.task_runner", NULL)
