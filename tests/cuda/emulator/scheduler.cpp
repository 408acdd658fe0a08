// Runs a grid one block at a time, each thread a fibre. A warp runs as far as it can before the next one starts, and
// so does each lane, so that a missing barrier shows as a wrong result in one order or the other.

#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <vector>

#if ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

Dim threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 256 << 10;

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

struct Copy {
  void* target;
  const void* source;
  unsigned bytes, group;
};

struct Context {
  jmp_buf registers;
  const void* stack;
  size_t stack_bytes;
};

struct Fibre : Context {
  bool started;
  State state;
  unsigned exchanges, copy_groups;
  std::vector<Copy> copies;
};

Context scheduler;
Fibre fibres[MOST_THREADS];
Offer offers[2][MOST_THREADS];  // one is read while the other fills
void (*thread_body)(void**);
void** arguments;
const char* failure;

void leave_for(const Context& next) {
#if ADDRESS_SANITIZER
  static void* unused;
  __sanitizer_start_switch_fiber(&unused, next.stack, next.stack_bytes);
#endif
}

void arrive_from(Context& last) {
#if ADDRESS_SANITIZER
  __sanitizer_finish_switch_fiber(nullptr, &last.stack, &last.stack_bytes);
#endif
}

// _longjmp, unlike swapcontext, makes no system call.
void yield(State state) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.state = state;
  if (!_setjmp(fibre.registers)) leave_for(scheduler), _longjmp(scheduler.registers, 1);
  arrive_from(scheduler);
}

void fibre_main() {
  arrive_from(scheduler);
  for (;;) thread_body(arguments), yield(DONE);
}

void start(Fibre& fibre) {
  static ucontext_t context;
  if (!fibre.stack) fibre.stack = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  fibre.stack_bytes = STACK_BYTES, fibre.started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = const_cast<void*>(fibre.stack), context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fibre_main, 0);
  leave_for(fibre), setcontext(&context);
}

void resume(unsigned thread) {
  Fibre& fibre = fibres[threadIdx.x = thread];
  if (!_setjmp(scheduler.registers)) {
    if (!fibre.started) start(fibre);
    leave_for(fibre), _longjmp(fibre.registers, 1);
  }
  arrive_from(fibre);
}

// Until every lane has ended or reached the block's barrier.
void run_warp(unsigned first, bool reverse) {
  const unsigned lanes = blockDim.x - first < WARP ? blockDim.x - first : WARP;
  for (unsigned waiting = WARP; waiting == WARP && !failure;) {
    waiting = 0;
    for (unsigned i = 0; i < lanes && !failure; ++i) {
      const unsigned thread = first + (reverse ? lanes - 1 - i : i);
      if (fibres[thread].state != DONE) resume(thread);
      waiting += fibres[thread].state == AT_WARP_BARRIER;
    }
    if (waiting % WARP && !failure) failure = "only part of a warp reached an operation of the whole warp";
  }
}

void run_block(bool reverse) {
  const unsigned threads = blockDim.x, warps = (threads + WARP - 1) / WARP;
  for (unsigned thread = 0; thread < threads; ++thread) {
    Fibre& fibre = fibres[thread];
    fibre.state = READY, fibre.exchanges = 0, fibre.copies.clear();
  }
  for (unsigned waiting = threads; waiting == threads && !failure;) {
    for (unsigned i = 0; i < warps; ++i) run_warp((reverse ? warps - 1 - i : i) * WARP, reverse);
    waiting = 0;
    for (unsigned thread = 0; thread < threads; ++thread) waiting += fibres[thread].state == AT_BLOCK_BARRIER;
    if (waiting % threads && !failure) failure = "only part of a block reached a barrier";
  }
}

void on_signal(int number) { fault(number == SIGSEGV ? "an access out of bounds" : "a misaligned access"); }

// As CuPy's -ftz=true does, on x86-64 alone. It would flush float64 too, which a GPU never does.
struct FlushedDenormals {
#if __x86_64__
  static constexpr unsigned RESULTS_AND_OPERANDS = 0x8040;
  const unsigned before = __builtin_ia32_stmxcsr();

  explicit FlushedDenormals(bool flush) { __builtin_ia32_ldmxcsr(before | flush * RESULTS_AND_OPERANDS); }
  ~FlushedDenormals() { __builtin_ia32_ldmxcsr(before); }
#else
  explicit FlushedDenormals(bool) {}
#endif
};

}  // namespace

void block_barrier() { yield(AT_BLOCK_BARRIER); }

const Offer* warp_exchange(const void* offer, unsigned bytes) {
  Offer* all = offers[fibres[threadIdx.x].exchanges++ % 2];
  memcpy(all + threadIdx.x, offer, bytes);
  yield(AT_WARP_BARRIER);
  return all + threadIdx.x / WARP * WARP;
}

void queue_copy(void* target, const void* source, unsigned bytes) {
  if ((size_t(target) | size_t(source)) % bytes) fault("a misaligned access");
  memset(target, 0xff, bytes);
  fibres[threadIdx.x].copies.push_back({target, source, bytes, fibres[threadIdx.x].copy_groups});
}

void close_copy_group() { ++fibres[threadIdx.x].copy_groups; }

void land_copies(unsigned pending_groups) {
  Fibre& fibre = fibres[threadIdx.x];
  auto copy = fibre.copies.begin();
  for (; copy != fibre.copies.end() && fibre.copy_groups - copy->group > pending_groups; ++copy)
    copy->source ? memcpy(copy->target, copy->source, copy->bytes) : memset(copy->target, 0, copy->bytes);
  fibre.copies.erase(fibre.copies.begin(), copy);
}

void fault(const char* reason) {
  failure = reason;
  for (;;) yield(DONE);
}

// Gives the reason for a failure, or null.
extern "C" VISIBLE const char* run_grid(void (*start_block)(), void (*run_thread)(void**), void** given,
                                        unsigned blocks, unsigned threads, int reverse, int flush) {
  const FlushedDenormals flushed(flush);
  const int signals[] = {SIGSEGV, SIGILL, SIGTRAP};  // the last two are the alignment check's trap, by processor
  struct sigaction ours = {}, theirs[3];
  ours.sa_handler = on_signal, ours.sa_flags = SA_NODEFER;
  for (int i = 0; i < 3; ++i) sigaction(signals[i], &ours, &theirs[i]);
  thread_body = run_thread, arguments = given, gridDim.x = blocks, blockDim.x = threads, failure = nullptr;
  for (unsigned i = 0; i < blocks && !failure; ++i) {
    blockIdx.x = reverse ? blocks - 1 - i : i;
    start_block();
    run_block(reverse);
  }
  for (int i = 0; i < 3; ++i) sigaction(signals[i], &theirs[i], nullptr);
  if (failure)
    for (Fibre& fibre : fibres) fibre.started = false;  // some stopped halfway
  return failure;
}
