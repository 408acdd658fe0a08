"""What each kind of work in a convolution costs, in cycles of a core that does two vector FMAs in each.

The figures are least-squares fits to timings of random shapes under several schemes: the first of each three on an AMD
Zen 3 with AVX2, the second on an Intel Xeon with AVX-512, whose shared cache is much slower beside its arithmetic, and
the third on an AMD Zen 5 with AVX-512. `python -m benchmarks.prices` makes such a fit. The third column is
drawn a third of the way to the first, or more where a fitted price misled the weight's gradient or a photo's layers.
Data is counted in vectors unless stated.
"""

from __future__ import annotations

from ..compiled import cpu
from ..machine import ENOUGH_TASKS, NEAREST_CACHE, OWN_CACHE, PLANNED_CORES, SHARED_CACHE, THREADED_CYCLES

FITTED = {
    # Staging
    "box": (700, 840, 650),
    "row_in": (30, 48, 10),
    "transpose_in": (4.7, 4.9, 5.4),
    "copy_in": (3, 3.2, 2.2),
    "gather": (3, 4.1, 2.2),  # a load from every second element of x, or of one element at a longer step
    "input_transform": (2.6, 3.8, 2.5),  # along one axis
    "guard_vector": (1.6, 8.9, 4),
    "guard_pixel": (5, 0, 1.8),
    # The product
    "sliding_fma": (0.65, 0.79, 0.64),
    "planar_fma": (0.45, 0.36, 0.42),
    "planar_load": (0.53, 0.89, 0.74),
    "far_plane": (1.9, 3, 1),  # staged in planes, or from them, in a box that overflows the nearest cache
    "fma": (0.51, 0.44, 0.51),
    "latency": (0.14, 0.29, 0.2),  # an FMA that a small tile leaves idle
    "tile": (20, 30, 16),
    "run": (4.4, 2.9, 3.5),
    "point": (100, 26, 140),
    "far_operand": (0.82, 9.4, 0.59),  # read from outside the core's cache
    # Emitting
    "depthwise_out": (5.4, 7, 5.1),
    "task": (32, 0, 35),
    "row_out": (90, 0, 74),
    "transpose_out": (6.3, 9.2, 6),
    "copy_out": (4.8, 9.5, 4.7),
    "pixel_out": (6, 0, 3.9),
    "output_transform": (1.6, 2.6, 2.2),
    # Weights that are read from the shared cache, and from beyond it
    "shared_weight": (0.4, 3.8, 0.86),
    "far_weight": (0.4, 0, 0.14),
}
_ESTIMATED = {
    "register_row": (4, 6, 4),  # of y, that the micro-kernel stores itself
    "register_out": (2, 3, 2),
    "thin_pixel": (1.6, 2, 1.6),  # of few channels, transposed in or out
    "ragged_depthwise": (12, 0, 12),  # a pixel whose channels end in part of a vector
    "block": (150, 150, 150),  # of outputs that have the same live taps
    "block_weight": (0.5, 0.8, 0.5),  # read again for each such block
    "dot_gather": (1.5, 1.5, 1.5),  # one element of a window
    "dot_fma": (0.68, 0.68, 0.68),
    "dot_sum": (6, 8, 6),  # across the lanes
    "memory_weight": (7, 12, 7),
    "pack": (4, 12, 4),
    "mix": (5, 12, 5),  # into Winograd's form
    # An engine that rounds
    "gain": (5, 6, 5),  # to measure a vector of weights
    "round_row": (3, 4, 3),
    "round_segment": (18, 20, 18),  # of a row, beside its vectors
    "round_column": (4, 5, 4),
    "column_rows": (12, 12, 12),  # finding the scales of a vector of columns costs as much as so many more rows
    "scale_sum": (3.2, 3.5, 3.2),  # at the end of a segment
    "mixed_call": (15_000, 15_000, 15_000),
    # Not prices, but the bytes that a task can count on
    "nearest_cache": (NEAREST_CACHE, NEAREST_CACHE, NEAREST_CACHE),
    "own_cache": (OWN_CACHE * 3 // 4, OWN_CACHE * 3 // 2, OWN_CACHE * 3 // 2),
    "shared_cache": (SHARED_CACHE * 5 // 16,) * 3,
    # And the limits for sharing out work
    "planned_cores": (PLANNED_CORES, PLANNED_CORES, PLANNED_CORES),
    "enough_tasks": (ENOUGH_TASKS, ENOUGH_TASKS, ENOUGH_TASKS),
    "threaded_cycles": (THREADED_CYCLES, THREADED_CYCLES, THREADED_CYCLES),
}
_ZEN_3, _XEON, _ZEN_5 = ({name: float(row[at]) for name, row in (FITTED | _ESTIMATED).items()} for at in range(3))


def prices_for(vector_bytes: int) -> dict[str, float]:
    if vector_bytes < 64:
        return _ZEN_3
    return _XEON if cpu.is_intel else _ZEN_5
