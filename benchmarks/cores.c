/* Stands in for `run_tasks` of pyx/runtime/threads.pyx, and tells how long each job would take on many cores.

It runs each thread's share in turn, times every task, and then replays the threads' stealing on those times. */
#include <stdlib.h>
#include <sys/types.h>
#include <time.h>

enum { MOST_THREADS = 1024, MOST_REGIONS = 24, PAGE = 4096 };
static const double JOB_SECONDS = 2e-6; /* to hand a job to the team, and to learn that it is done */

/* As in pyx/common/tasks.pxd and scratch.pxd. */
typedef struct { char* scratch; ssize_t memo; } Worker;
typedef struct { ssize_t size; int regions; ssize_t region_ends[MOST_REGIONS]; } Scratch;
typedef void (*Task)(const void* context, ssize_t index, Worker* worker);

typedef struct { ssize_t next, stop; double clock; int turn; } Seat;

int cores = 1;
struct { double real_seconds, simulated_seconds, jobs, tasks; } totals; /* of all jobs so far */

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Memory that is kept from job to job, as page faults would count against the tasks. */
static void* at_least(void** memory, size_t* room, size_t size) {
    if (size > *room) {
        free(*memory);
        *room = (size / PAGE + 1) * PAGE;
        if (!(*memory = aligned_alloc(PAGE, *room))) abort();
    }
    return *memory;
}

/* The seat that is free first takes its own next task, or else the last of the next share that has any. */
static double seconds_to_finish(Seat* seats, int threads, const double* seconds, ssize_t count) {
    double last = 0;
    for (; count; count--) {
        int taker = 0;
        for (int seat = 1; seat < threads; seat++)
            if (seats[seat].clock < seats[taker].clock) taker = seat;
        Seat *seat = &seats[taker], *share;
        while (share = &seats[(taker + seat->turn) % threads], share->next == share->stop) seat->turn++;
        seat->clock += seconds[share == seat ? share->next++ : --share->stop];
        if (seat->clock > last) last = seat->clock;
    }
    return last;
}

int run_tasks(Task task, const void* context, ssize_t count, Scratch scratch, int threaded) {
    static Seat seats[MOST_THREADS];
    static void *arena, *times;
    static size_t arena_room, times_room;
    double start = now();
    int threads = !threaded || count <= 1 ? 1 : count < cores ? count : cores;
    char* memory = at_least(&arena, &arena_room, scratch.size + PAGE);
    double* seconds = at_least(&times, &times_room, (count + 1) * sizeof(double));
    for (int seat = 0; seat < threads; seat++) {
        Worker worker = {memory, -1};
        seats[seat] = (Seat){count * seat / threads, count * (seat + 1) / threads, 0, 0};
        double before = now();
        for (ssize_t index = seats[seat].next; index < seats[seat].stop; index++) {
            task(context, index, &worker);
            double after = now();
            seconds[index] = after - before;
            before = after;
        }
    }
    totals.simulated_seconds += seconds_to_finish(seats, threads, seconds, count) + (threads > 1 ? JOB_SECONDS : 0);
    totals.jobs += 1;
    totals.tasks += count;
    totals.real_seconds += now() - start;
    return 0;
}
