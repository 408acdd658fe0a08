# Starting threads, and finding out how many more the system allows.
from libc.errno cimport EAGAIN, errno
from libc.signal cimport SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_NONE, mmap, munmap
from posix.signal cimport sigdelset, sigfillset, sigset_t
from posix.unistd cimport close, usleep

ctypedef void* (*ThreadMain)(void* argument) noexcept nogil

cdef extern from "<signal.h>" nogil:
    int SIG_SETMASK
    int pthread_sigmask(int how, const sigset_t* mask, sigset_t* old_mask)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_attr_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, ThreadMain main, void* argument)
    int pthread_detach(pthread_t thread)
    int pthread_join(pthread_t thread, void** returned)
    int pthread_attr_init(pthread_attr_t* attributes)
    int pthread_attr_getstacksize(const pthread_attr_t* attributes, size_t* size)
    int pthread_attr_setstacksize(pthread_attr_t* attributes, size_t size)
    int pthread_attr_destroy(pthread_attr_t* attributes)
    int pthread_mutex_init(pthread_mutex_t* mutex, void* attributes)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)
    int pthread_mutex_destroy(pthread_mutex_t* mutex)

cdef extern from "<sys/file.h>" nogil:
    int LOCK_EX, LOCK_NB
    int flock(int descriptor, int operation)

cdef extern from "runtime/platform.h" nogil:
    int sched_yield()
    long own_thread_id()
    bint thread_exists(long thread_id)

cdef enum:
    MOST_THREADS = 1024
    SPARE_THREADS = 2  # their room is left for OpenMP's own allocations, and for the rest of the program
    # The address space that glibc takes, if it can, for a new thread's allocations.
    MALLOC_ARENA_BYTES = 64 * 1024 * 1024
    TURN_POLL_MICROSECONDS = 250
    MOST_TURN_POLLS = 2000  # half a second, in case the process whose turn it is has been stopped


cdef inline int take_turn(const char* path) noexcept nogil:
    """Wait while another process grows its team, by locking a file that all have. `end_turn` takes the result.

    Workers often share a limit on processes and begin together. Without turns, they would all count on the same room.
    """
    cdef int _, descriptor = open(path, O_RDONLY | O_CLOEXEC)
    for _ in range(MOST_TURN_POLLS):
        if flock(descriptor, LOCK_EX | LOCK_NB) == 0 or errno != EAGAIN:
            break
        usleep(TURN_POLL_MICROSECONDS)
    return descriptor


cdef inline void end_turn(int descriptor) noexcept nogil:
    if descriptor >= 0:
        close(descriptor)


cdef inline bint start_without_signals(ThreadMain main) noexcept nogil:
    """Start a thread that takes no signals but its own faults. The threads that it starts inherit that."""
    cdef sigset_t blocked, usual
    cdef pthread_t thread
    cdef int[6] faults = [SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP]
    cdef int fault
    sigfillset(&blocked)
    for fault in faults:
        sigdelset(&blocked, fault)  # a blocked fault would end the process without running its handler
    pthread_sigmask(SIG_SETMASK, &blocked, &usual)
    cdef bint started = pthread_create(&thread, NULL, main, NULL) == 0
    pthread_sigmask(SIG_SETMASK, &usual, NULL)
    if started:
        pthread_detach(thread)
    return started


cdef inline void* wait_at_gate(void* gate) noexcept nogil:
    pthread_mutex_lock(<pthread_mutex_t*>gate)
    pthread_mutex_unlock(<pthread_mutex_t*>gate)
    return <void*>own_thread_id()


cdef inline void wait_until_gone(pthread_t thread) noexcept nogil:
    cdef void* thread_id
    pthread_join(thread, &thread_id)
    while thread_exists(<long>thread_id):  # Linux counts it against the limits a little longer
        sched_yield()


cdef inline int try_threads(int count, const pthread_attr_t* attributes) noexcept nogil:
    """How many of `count` threads can exist at once. They are all gone again when this returns."""
    cdef pthread_t[MOST_THREADS + SPARE_THREADS] threads
    cdef pthread_mutex_t gate
    cdef int index, started = 0
    pthread_mutex_init(&gate, NULL)
    pthread_mutex_lock(&gate)
    while started < count and pthread_create(&threads[started], attributes, wait_at_gate, &gate) == 0:
        started += 1
    pthread_mutex_unlock(&gate)
    for index in range(started):
        wait_until_gone(threads[index])
    pthread_mutex_destroy(&gate)
    return started


cdef inline int room_for_threads(int wanted, size_t least_stack_bytes) noexcept nogil:
    """How many of the `wanted` threads OpenMP can start now. It would end the process if it failed to start one.

    Limits on address space, on a user's processes and on a container's all count, so the only sure test is a trial.
    """
    cdef pthread_attr_t attributes
    cdef size_t default_stack_bytes
    if wanted <= 0:
        return 0
    pthread_attr_init(&attributes)
    pthread_attr_getstacksize(&attributes, &default_stack_bytes)
    pthread_attr_setstacksize(&attributes, max(default_stack_bytes, least_stack_bytes))
    cdef void* arena = mmap(NULL, MALLOC_ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    cdef int started = try_threads(wanted + SPARE_THREADS, &attributes)
    if arena != MAP_FAILED:
        munmap(arena, MALLOC_ARENA_BYTES)
    pthread_attr_destroy(&attributes)
    return max(started - SPARE_THREADS, 0)
