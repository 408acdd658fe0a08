/* What _runtime.pyx needs of the compiler and the system, with stand-ins where they lack it. */
#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_wtime() 0.0
#endif

#ifdef __x86_64__
#define cpu_supports(feature) __builtin_cpu_supports(feature)
#define IS_INTEL __builtin_cpu_is("intel")
#else
#define cpu_supports(feature) 0
#define IS_INTEL 0
#endif

#define HAS_AVX2 (cpu_supports("avx2") && cpu_supports("fma")) /* every such CPU has F16C */
#define HAS_AVX512 (cpu_supports("avx512f") && cpu_supports("avx512vl") && cpu_supports("avx512bw") \
                    && cpu_supports("avx512dq"))
#ifdef __linux__
#include <sched.h>
static void leave_cpu(int cpu) {
    cpu_set_t allowed, others;
    if (cpu < 0 || sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
#define sched_getcpu() 0
#define leave_cpu(cpu)
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

#define take_next(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
