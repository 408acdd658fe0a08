/* What the runtime needs of the compiler and the system, with stand-ins where they lack it. */
#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_get_num_threads() 1
#define omp_get_proc_bind() 0
#define omp_get_wtime() 0.0
#endif

#ifdef __x86_64__
#define cpu_supports(feature) __builtin_cpu_supports(feature)
#define IS_INTEL __builtin_cpu_is("intel")
#define spin_hint() __builtin_ia32_pause()
#else
#define cpu_supports(feature) 0
#define IS_INTEL 0
#define spin_hint()
#endif

#define HAS_AVX2 (cpu_supports("avx2") && cpu_supports("fma")) /* every such CPU has F16C */
#define HAS_AVX512 (cpu_supports("avx512f") && cpu_supports("avx512vl") && cpu_supports("avx512bw") \
                    && cpu_supports("avx512dq"))

#include <sched.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

/* Move this thread to another CPU that it may use, if it is on that one. */
static inline void leave_cpu(int cpu) {
    cpu_set_t allowed, others;
    if (cpu < 0 || sched_getcpu() != cpu) return;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

/* Linux has an affinity for each thread. That of the main thread stands for the process, as it does in `taskset -p`. */
static cpu_set_t cpus_at_import;

static inline void note_cpus_at_import(void) { sched_getaffinity(getpid(), sizeof cpus_at_import, &cpus_at_import); }

/* Give this thread the CPUs of the process. If those are too few for `threads`, add the ones that it had at import. */
static inline void take_process_cpus(int threads) {
    cpu_set_t cpus;
    if (sched_getaffinity(getpid(), sizeof cpus, &cpus) != 0) return;
    if (CPU_COUNT(&cpus) < threads) CPU_OR(&cpus, &cpus, &cpus_at_import);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

#define own_thread_id() syscall(SYS_gettid)
#define thread_exists(id) (syscall(SYS_tgkill, getpid(), id, 0) == 0)
#else
#define sched_getcpu() 0
#define leave_cpu(cpu)
#define note_cpus_at_import()
#define take_process_cpus(threads)
#define own_thread_id() 0
#define thread_exists(id) 0
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start))
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

#define atomic_read(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
#define atomic_add(word, value) __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST)
#define atomic_and(word, value) __atomic_fetch_and(word, value, __ATOMIC_SEQ_CST)
#define atomic_swap(word, value) __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST)
#define atomic_replace(word, old, new) __sync_bool_compare_and_swap(word, old, new)
