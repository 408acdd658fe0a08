"""What the planners assume of the CPU.

The sizes are those of an AMD Zen 3 core, and few current cores have less. They are not read from the machine, so no
sum depends on its caches or its number of cores. A plan does depend on the instruction set, and a convolution's also
on the CPU's vendor, whose prices (conv/prices.py) choose the method. Results may differ with either.
"""

CACHE_LINE = 64
NEAREST_CACHE = 32 << 10
OWN_CACHE = 512 << 10  # the largest that a core has to itself
SHARED_CACHE = 32 << 20
PLANNED_CORES = 16  # a desktop's
ENOUGH_TASKS = 2 * PLANNED_CORES  # to keep them busy, even if tasks differ in cost
THREADED_CYCLES = 12_000  # work that repays a second thread: a few times what it costs to hand some over
