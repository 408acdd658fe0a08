"""What the planners assume of a GPU. Only the number of multiprocessors is read from the device.

The sizes hold from compute capability 7.5 on. The speeds were fitted on an H100, and only have to rank algorithms.
"""

from .._core.types import FLOAT16, FLOAT32, FLOAT64

WARP = 32  # threads that run in step
VECTOR_BYTES = 16  # a thread's widest access; a dense array starts at a multiple of it
SECTOR_BYTES = 32  # the least that memory delivers
CACHE_LINE = 128
SHARED_BYTES = 48 << 10  # the shared memory that a block may have without asking
BUSY_THREADS = 512  # on one multiprocessor, enough to hide the wait for memory

# In cycles of one multiprocessor.
LAUNCH_CYCLES = 5000
BYTES_PER_CYCLE = 15  # its share of the memory's bandwidth
SUMS_PER_CYCLE = {FLOAT16: 200, FLOAT32: 7.5, FLOAT64: 7.5}  # of a matrix product, each over 64 bytes of each operand
