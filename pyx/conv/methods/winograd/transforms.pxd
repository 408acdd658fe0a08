# Winograd's minimal filtering (Lavin and Gray, 2016), along the height, the width or both.
#
# A tile of outputs is a product of polynomials. The input transform evaluates one at `size` points: 0, pairs +p and
# -p, and infinity. The micro-kernel multiplies by the filter's values at each point, and the output transform
# interpolates. With a stride of 2, the even inputs meet only the even taps and the odd inputs only the odd ones: two
# filters of stride 1, the phases, whose sums add up. With a dilation of 2, even and odd outputs read different inputs:
# two tiles side by side. Either way `interleave` neighbouring pixels go through a transform as one longer element.
#
# The input transform also takes interpolation's scale. So a phase of one tap has the same weight at every point.
from libc.math cimport sqrt

from common.integers cimport round_up
from common.scratch cimport odd_lines
from common.vector cimport LANES, REAL_BITS, opaque, out_of_line, real, v_all, v_fma, v_load, v_store, vec
from conv.methods.winograd.tiling cimport point_count
from conv.plan cimport ConvBox, Plan, reserve_reals
from conv.problem cimport BATCH, DEPTH, HEIGHT, WIDTH
from conv.scheme cimport AxisScheme, operand_pixels
from conv.stage cimport staged_length

cdef enum:
    MOST_POINTS = 8
    BETWEEN = 12288 // (REAL_BITS // 8)  # elements between the two transforms that the nearest cache has room for

cdef enum Transform:
    OF_INPUT
    OF_OUTPUT
    OF_GRADIENT

cdef struct Transforms:
    Py_ssize_t spectrum  # the region that holds the transformed box, point by point
    Py_ssize_t point_stride
    Py_ssize_t between  # the region for a strip that has been transformed along one axis

cdef struct Lines:  # `count` transforms of `length` elements, in whole vectors
    const real* source
    Py_ssize_t source_step, source_stride  # between a transform's inputs, and between transforms
    real* target
    Py_ssize_t target_step, target_stride
    Py_ssize_t count, length


cdef inline double point_squared(int size, int pair) noexcept nogil:
    """Points close to 1, and each other's reciprocals, lose the least precision."""
    if size == 6:
        return 2.0 if pair else 0.5
    return 1.0 if pair == 0 else 0.25 if pair == 1 else 4.0


cdef inline double point(int size, int pair) noexcept nogil:
    return sqrt(point_squared(size, pair))


cdef inline double finite_point(int size, int index) noexcept nogil:
    """0 comes first, and then each pair."""
    if index == 0:
        return 0
    return point(size, index // 2) if index % 2 else -point(size, index // 2 - 1)


cdef inline double point_scale(int size, int pair) noexcept nogil:
    """Interpolation divides by the product of a point's distances from the others. Pair -1 is the point at 0."""
    cdef double square = point_squared(size, pair) if pair >= 0 else 0, product = 2 * square if pair >= 0 else 1
    cdef int other
    for other in range(size // 2 - 1):
        if other != pair:
            product *= square - point_squared(size, other)
    return 1 / product


cdef inline void input_transform_pair(const vec* data, real* target, Py_ssize_t target_step, int size,
                                      int pair) noexcept nogil:
    cdef vec[MOST_POINTS] rest
    cdef int i
    # Filter by (z**2 - p**2) for every other pair's p, which leaves four values.
    for i in range(size):
        rest[i] = data[i]
    if size > 4:
        for i in range(size - 2):
            rest[i] = v_fma(v_all(-point_squared(size, pair == 0)), rest[i], rest[i + 2])
    if size > 6:
        for i in range(4):
            rest[i] = v_fma(v_all(-point_squared(size, 1 if pair == 2 else 2)), rest[i], rest[i + 2])
    cdef double scale = point_scale(size, pair)
    cdef vec even = v_all(scale) * rest[2]
    v_store(target + (2 * pair + 1) * target_step, v_fma(v_all(scale * point(size, pair)), rest[1], even))
    v_store(target + (2 * pair + 2) * target_step, v_fma(v_all(-scale * point(size, pair)), rest[1], even))
    if pair == 0:
        v_store(target, v_all(point_scale(size, -1)) * v_fma(v_all(-point_squared(size, 0)), rest[0], rest[2]))
        v_store(target + (size - 1) * target_step, v_fma(v_all(-point_squared(size, 0)), rest[1], rest[3]))


cdef inline void input_transform_vector(const real* source, Py_ssize_t source_step, real* target,
                                        Py_ssize_t target_step, int size) noexcept nogil:
    cdef vec[MOST_POINTS] data
    cdef int i
    for i in range(size):
        data[i] = v_load(source + i * source_step)
    input_transform_pair(data, target, target_step, size, 0)
    if size > 4:
        input_transform_pair(data, target, target_step, size, 1)
    if size > 6:
        input_transform_pair(data, target, target_step, size, 2)


cdef inline void output_transform_vector(const real* source, Py_ssize_t source_step, real* target,
                                         Py_ssize_t target_step, int size, int tile) noexcept nogil:
    cdef vec[MOST_POINTS] both  # each pair's sum and difference
    cdef double[MOST_POINTS] power
    cdef vec plus, minus, total
    cdef int i, pair, pairs = size // 2 - 1
    for pair in range(pairs):
        plus, minus = v_load(source + (2 * pair + 1) * source_step), v_load(source + (2 * pair + 2) * source_step)
        both[2 * pair], both[2 * pair + 1], power[pair] = plus + minus, plus - minus, 1
    for i in range(size - 1):
        total = v_all(power[0]) * both[i % 2]
        for pair in range(1, pairs):
            total = v_fma(v_all(power[pair]), both[2 * pair + i % 2], total)
        for pair in range(pairs):
            power[pair] *= point(size, pair)
        if i == 0:
            total = total + v_load(source)
        elif i == tile - 1:
            v_store(target + i * target_step, total + v_load(source + (size - 1) * source_step))
            return
        v_store(target + i * target_step, total)


cdef inline void gradient_transform_vector(const real* source, Py_ssize_t source_step, real* target,
                                           Py_ssize_t target_step, int size, int tile) noexcept nogil:
    """The output transform's transpose, which evaluates a tile of gradients as a polynomial."""
    cdef vec[MOST_POINTS] both  # each pair's even and odd terms
    cdef double[MOST_POINTS] power
    cdef vec value
    cdef int i, pair, pairs = size // 2 - 1
    for i in range(size - 1):
        value = v_load(source + i * source_step)
        for pair in range(pairs):
            power[pair] = power[pair] * point(size, pair) if i else 1
            if i < 2:
                both[2 * pair + i] = v_all(power[pair]) * value
            else:
                both[2 * pair + i % 2] = v_fma(v_all(power[pair]), value, both[2 * pair + i % 2])
        if i == 0:
            v_store(target, value)
        elif i == tile - 1:
            break
    v_store(target + (size - 1) * target_step, value)
    for pair in range(pairs):
        v_store(target + (2 * pair + 1) * target_step, both[2 * pair] + both[2 * pair + 1])
        v_store(target + (2 * pair + 2) * target_step, both[2 * pair] - both[2 * pair + 1])


cdef inline void transform_sized(Lines t, int size, int tile, Transform which) noexcept nogil:
    cdef Py_ssize_t _, at
    cdef const real* source
    cdef real* target
    for _ in range(t.count):
        for at from 0 <= at < t.length by LANES:
            source, target = opaque(t.source + at), <real*>opaque(t.target + at)
            if which == OF_GRADIENT:
                gradient_transform_vector(source, t.source_step, target, t.target_step, size, tile)
            elif which == OF_OUTPUT:
                output_transform_vector(source, t.source_step, target, t.target_step, size, tile)
            else:
                input_transform_vector(source, t.source_step, target, t.target_step, size)
        t.source += t.source_stride
        t.target += t.target_stride


cdef inline void transform(Lines t, int size, int tile, Transform which) noexcept nogil:
    if size == 6:
        transform_sized(t, 6, tile, which)
    elif size == 4:
        transform_sized(t, 4, tile, which)
    else:
        transform_sized(t, 8, tile, which)


cdef inline out_of_line input_transform(Lines t, int size) noexcept nogil:
    transform(t, size, 0, OF_INPUT)


cdef inline out_of_line output_transform(Lines t, int size, int tile) noexcept nogil:
    transform(t, size, max(tile, 2), OF_OUTPUT)


cdef inline out_of_line gradient_transform(Lines t, int size, int tile) noexcept nogil:
    transform(t, size, max(tile, 2), OF_GRADIENT)


cdef inline void output_side_transform(Lines t, const AxisScheme* axis, Transform which) noexcept nogil:
    """From points to outputs as `t` has it, or for a gradient the other way."""
    if which == OF_OUTPUT:
        output_transform(t, axis.points, axis.tile)
    else:
        gradient_transform(Lines(source=t.target, source_step=t.target_step, source_stride=t.target_stride,
                                 target=<real*>t.source, target_step=t.source_step, target_stride=t.source_stride,
                                 count=t.count, length=t.length), axis.points, axis.tile)


cdef inline Py_ssize_t transformed_count(const Plan* plan, const ConvBox* box, int a) noexcept nogil:
    """The tiles along an axis, or its staged elements if it is computed directly."""
    cdef const AxisScheme* axis = &plan.scheme.axes[a]
    if axis.points > 1:
        return box.units[a] + axis.pieces - 1
    return (axis.segments - 1) * axis.length + staged_length(plan.scheme.axes, box, a)


cdef inline Py_ssize_t strip_tiles(const Plan* plan, Py_ssize_t tiles, Py_ssize_t item) noexcept nogil:
    """How many are transformed together, if a tile's points are `item` elements apart."""
    if plan.scheme.axes[HEIGHT].points == 1:
        return tiles
    return max(BETWEEN // (plan.scheme.axes[HEIGHT].points * plan.scheme.axes[WIDTH].tile * item), 1)


cdef inline out_of_line prepare_transforms(Plan* plan, Transforms* transforms, Py_ssize_t sums_pixel) noexcept nogil:
    """`sums_pixel` is the length of a pixel on the output's side."""
    cdef const AxisScheme* w = &plan.scheme.axes[WIDTH]
    cdef Py_ssize_t item = max(w.interleave * plan.problem.channels, w.unit_rows * sums_pixel)
    cdef Py_ssize_t one_tile = plan.scheme.axes[HEIGHT].points * (w.points * item + LANES)
    transforms.point_stride = odd_lines(operand_pixels(&plan.scheme) * plan.problem.channels, sizeof(real))
    transforms.spectrum = reserve_reals(plan, point_count(&plan.scheme) * transforms.point_stride)
    transforms.between = reserve_reals(plan, BETWEEN + 2 * one_tile)


cdef inline out_of_line input_transform_row(const Plan* plan, const ConvBox* box, const real* source, real* target,
                                            Py_ssize_t point_stride, real* between) noexcept nogil:
    """Transform one row of tiles: down, then across, in strips that keep what lies between in the nearest cache."""
    cdef const AxisScheme* h = &plan.scheme.axes[HEIGHT]
    cdef const AxisScheme* w = &plan.scheme.axes[WIDTH]
    cdef Py_ssize_t channels = plan.problem.channels, down = h.interleave * h.pitch * channels
    cdef Py_ssize_t item = w.interleave * channels, tiles, length, stride, i, done = 0
    cdef const real* line
    cdef Py_ssize_t count = transformed_count(plan, box, WIDTH)
    if w.points == 1:
        input_transform(Lines(source=source, source_step=down, source_stride=0, target=target,
                              target_step=point_stride, target_stride=0, count=1,
                              length=count * channels), h.points)
        return
    cdef Py_ssize_t strip = strip_tiles(plan, count, item)
    while done < count:
        tiles = min(strip, count - done)
        length = ((tiles - 1) * w.tile + w.points) * item
        stride = round_up(length, LANES) | LANES
        if h.points > 1:
            input_transform(Lines(source=source, source_step=down, source_stride=0, target=between, target_step=stride,
                                  target_stride=0, count=1, length=length), h.points)
        for i in range(h.points):
            line = <const real*>between + i * stride if h.points > 1 else source
            input_transform(Lines(source=line, source_step=item, source_stride=w.tile * item,
                                  target=target + i * w.points * point_stride, target_step=point_stride,
                                  target_stride=item, count=tiles, length=item), w.points)
        done += tiles
        source += tiles * w.tile * item
        target += tiles * item


cdef inline out_of_line input_transform_box(const Plan* plan, const Transforms* transforms, const ConvBox* box,
                                            char* scratch) noexcept nogil:
    """From the staged box to its spectrum."""
    cdef real* spectrum = <real*>(scratch + transforms.spectrum)
    cdef const AxisScheme* d = &plan.scheme.axes[DEPTH]
    cdef const AxisScheme* h = &plan.scheme.axes[HEIGHT]
    cdef Py_ssize_t plane, row, y, channels = plan.problem.channels
    for plane in range(box.count[BATCH] * d.segments * d.length):
        for row in range(transformed_count(plan, box, HEIGHT) * h.interleave):
            y = row // h.interleave * h.interleave * h.tile + row % h.interleave
            input_transform_row(plan, box, box.staged + (plane * d.pitch + y * h.pitch) * channels,
                                spectrum + (plane * d.operand_pitch + row * h.operand_pitch) * channels,
                                transforms.point_stride, <real*>(scratch + transforms.between))


cdef inline void output_side_row(const Plan* plan, const ConvBox* box, real* points, Py_ssize_t point_stride,
                                 real* outputs, Py_ssize_t pixel, real* between, Transform which) noexcept nogil:
    """Turn one row of tiles' products into sums, across and then down; or their gradients the other way."""
    cdef const AxisScheme* h = &plan.scheme.axes[HEIGHT]
    cdef const AxisScheme* w = &plan.scheme.axes[WIDTH]
    cdef Py_ssize_t item = w.unit_rows * pixel, tiles, i, done = 0
    cdef Lines across, down = Lines(source=points, source_step=point_stride, source_stride=0, target=outputs,
                                    target_step=h.unit_rows * box.padded[WIDTH] * pixel, target_stride=0, count=1,
                                    length=box.padded[WIDTH] * pixel)
    if w.points == 1:
        output_side_transform(down, h, which)
        return
    cdef Py_ssize_t strip = strip_tiles(plan, box.units[WIDTH], item)
    while done < box.units[WIDTH]:
        tiles = min(strip, box.units[WIDTH] - done)
        down.length = tiles * w.tile * item
        down.source, down.source_step, down.target = between, down.length | LANES, outputs
        if h.points > 1 and which == OF_GRADIENT:
            output_side_transform(down, h, which)
        across = Lines(source=points, source_step=point_stride, source_stride=item, target=outputs, target_step=item,
                       target_stride=w.tile * item, count=tiles, length=item)
        for i in range(h.points):
            if h.points > 1:
                across.target = between + i * down.source_step
            output_side_transform(across, w, which)
            across.source += w.points * point_stride
        if h.points > 1 and which == OF_OUTPUT:
            output_side_transform(down, h, which)
        done += tiles
        points += tiles * item
        outputs += down.length


cdef inline out_of_line output_side_box(const Plan* plan, const ConvBox* box, real* points, Py_ssize_t point_stride,
                                        real* outputs, Py_ssize_t pixel, real* between, Transform which) noexcept nogil:
    cdef const AxisScheme* h = &plan.scheme.axes[HEIGHT]
    cdef Py_ssize_t row, y, across = box.units[WIDTH] * plan.scheme.axes[WIDTH].unit_rows
    for row in range(box.rows // across):
        y = row // h.unit_rows * h.unit + row % h.unit_rows
        output_side_row(plan, box, points + row * across * pixel, point_stride,
                        outputs + y * box.padded[WIDTH] * pixel, pixel, between, which)
