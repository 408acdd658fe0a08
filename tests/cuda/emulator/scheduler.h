// What the scheduler gives to kernels. There are no standard headers here, so that each kernel compiles quickly.

#define VISIBLE __attribute__((visibility("default")))

#if defined(__SANITIZE_ADDRESS__)
#define ADDRESS_SANITIZER 1
#elif defined(__has_feature)
#define ADDRESS_SANITIZER __has_feature(address_sanitizer)
#endif

struct Dim { unsigned x; };
struct Offer { unsigned char bytes[32]; };

extern "C" {
extern VISIBLE Dim threadIdx, blockIdx, blockDim, gridDim;
VISIBLE void block_barrier();
// Waits for the whole warp, and gives what each of its lanes offered.
VISIBLE const Offer* warp_exchange(const void* offer, unsigned bytes);
// A copy poisons its target at once, and lands only when it is awaited. No source means zeros.
VISIBLE void queue_copy(void* target, const void* source, unsigned bytes);
VISIBLE void close_copy_group();
VISIBLE void land_copies(unsigned pending_groups);
[[noreturn]] VISIBLE void fault(const char* reason);
}
