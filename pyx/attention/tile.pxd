# A tile: the scores of a few rows with one block of keys. It leaves out the keys at either end that no row sees, and
# gives the other hidden keys a score of -inf.
from libc.math cimport INFINITY
from libc.stdint cimport uint16_t

from common.regions cimport Regions, take_region
from common.scratch cimport odd_lines
from common.storage cimport NATIVE, NPY_DOUBLE, NPY_FLOAT, NPY_HALF, element, for_storage, from_float16, is_float16
from common.vector cimport (LANES, i_all, i_count, i_greater, out_of_line, real, v_all, v_equal, v_load, v_select,
                            v_store, vec)
from product.registers cimport PANEL

from attention.operands cimport (Matrix, add_skipping_zeros, as_panels, clear_rows, corner, is_finite, list_rows,
                                 matrix, multiply_rows, padded, stage_row)
from attention.problem cimport Call, Plan, Row, Sequence, keys_seen, next_row, row_offset

cdef extern from "numpy/ndarraytypes.h":
    """
    #include <float.h>
    #define LOWEST (REAL_BITS == 32 ? -FLT_MAX : -DBL_MAX)
    """
    const int NPY_BOOL
    const real LOWEST  # the most negative finite number

cdef struct Tile:
    const Sequence* sequence
    Row row  # the first
    Py_ssize_t rows
    Py_ssize_t key, keys  # the first in the sequence, and how many. There may be none.
    Py_ssize_t skipped  # keys at the start of the block: whole panels
    bint has_hidden  # whether some row may not see one of those keys
    Matrix bias  # the mask as numbers to add, if there is one

cdef struct TileSpace:  # in scratch
    Matrix scores
    Py_ssize_t* score_at  # of each row
    Py_ssize_t* query_at
    real* bias  # laid out as the scores
    real* viewers  # for each key of the block, how many of the staged rows the mask shows it to


cdef inline Matrix take_matrix(Regions* regions, Py_ssize_t rows, Py_ssize_t stride) noexcept nogil:
    return matrix(take_region(regions, rows * stride * sizeof(real)), stride)


cdef inline void take_tile_space(const Call* call, Regions* regions, TileSpace* space) noexcept nogil:
    cdef const Plan* plan = &call.plan
    space.scores = take_matrix(regions, plan.tile_rows, odd_lines(plan.block_keys, sizeof(real)))
    space.score_at = <Py_ssize_t*>take_region(regions, plan.tile_rows * sizeof(Py_ssize_t))
    space.query_at = <Py_ssize_t*>take_region(regions, plan.tile_rows * sizeof(Py_ssize_t))
    if call.mask:
        space.bias = take_matrix(regions, plan.tile_rows, space.scores.stride).values
        space.viewers = <real*>take_region(regions, plan.block_keys * sizeof(real))


cdef inline void list_tile_rows(const Plan* plan, const TileSpace* space) noexcept nogil:
    list_rows(space.score_at, plan.tile_rows, space.scores.stride)
    list_rows(space.query_at, plan.tile_rows, padded(plan.depth))


cdef inline out_of_line stage_queries(const Call* call, const Sequence* sequence, Row row, Py_ssize_t rows,
                                      Matrix target) noexcept nogil:
    """Times the scale."""
    cdef const Plan* plan = &call.plan
    cdef Py_ssize_t i
    for i in range(rows):
        for_storage(plan.storage, stage_row, element(sequence.query, row_offset(plan, row, plan.query), plan.storage),
                    plan.depth, call.scale, target.values + i * target.stride)
        next_row(plan, &row)


cdef inline real mask_value(const char* mask, Py_ssize_t at, int storage) noexcept nogil:
    if storage == NPY_BOOL:
        return 0 if mask[at] else -INFINITY
    if storage == NPY_HALF:
        return <real>from_float16((<const uint16_t*>mask)[at])
    if storage == NPY_FLOAT:
        return (<const float*>mask)[at]
    cdef double value = (<const double*>mask)[at]
    cdef double least = -INFINITY if value == -INFINITY else LOWEST  # rounding must not hide a key
    return <real>(least if value < least else value)


cdef inline void stage_mask_row(const Plan* plan, const char* mask, Py_ssize_t keys, real* bias) noexcept nogil:
    cdef Py_ssize_t key, step = plan.mask_key_stride
    cdef int storage = plan.mask_storage
    if step == 1 and storage == NPY_BOOL:
        for key in range(keys):
            bias[key] = mask_value(mask, key, NPY_BOOL)
    elif step == 1 and (storage == NATIVE or is_float16(storage)):
        for_storage(storage, stage_row, mask, keys, 1, bias)
    elif step == 1 and storage == NPY_DOUBLE:  # as NumPy makes them by default
        for key in range(keys):
            bias[key] = mask_value(mask, key, NPY_DOUBLE)
    else:
        for key in range(keys):
            bias[key] = mask_value(mask, key * step, storage)


cdef inline out_of_line stage_mask(const Plan* plan, Tile* tile, const TileSpace* space) noexcept nogil:
    """Make the tile's bias from the mask, and drop the keys at either end that it hides from every row."""
    cdef bint rows_agree = plan.mask.token == 0 and (plan.mask.head == 0 or plan.group == 1)
    cdef Py_ssize_t i, at, first = 0, stop = tile.keys, rows = 1 if rows_agree else tile.rows
    cdef real* viewers = space.viewers
    cdef real* bias
    cdef vec sees
    cdef bint has_hidden = False
    cdef Row row = tile.row
    clear_rows(matrix(viewers, 0), 1, stop)
    for i in range(rows):
        at = row_offset(plan, row, plan.mask) + tile.key * plan.mask_key_stride
        bias = space.bias + i * space.scores.stride
        stage_mask_row(plan, tile.sequence.mask + at * plan.mask_itemsize, stop, bias)
        for at from 0 <= at < stop by LANES:
            sees = v_select(v_equal(v_load(bias + at), v_all(-INFINITY)), v_all(0), v_all(1))
            v_store(viewers + at, v_load(viewers + at) + sees)
        next_row(plan, &row)
    while stop > 0 and viewers[stop - 1] == 0:
        stop -= 1
    while first < stop and viewers[first] == 0:
        first += 1
    tile.skipped = first // PANEL * PANEL
    for at in range(tile.skipped, stop):
        has_hidden |= viewers[at] != rows
    tile.has_hidden |= has_hidden
    tile.key += tile.skipped
    tile.keys = stop - tile.skipped
    tile.bias = matrix(space.bias + tile.skipped, 0 if rows_agree else space.scores.stride)


cdef inline Tile find_tile(const Plan* plan, const Sequence* sequence, Row row, Py_ssize_t rows, Py_ssize_t key,
                           Py_ssize_t keys, const TileSpace* space) noexcept nogil:
    """Of the block that has `keys` from `key` on."""
    cdef Tile tile
    cdef Py_ssize_t last_token = row.token + (row.member + rows - 1) // plan.group
    tile.sequence, tile.row, tile.rows = sequence, row, rows
    tile.key, tile.skipped = key, 0
    tile.keys = max(min(keys, keys_seen(plan, sequence, last_token) - key), 0)
    tile.has_hidden = keys_seen(plan, sequence, row.token) < key + tile.keys
    tile.bias = matrix(NULL, 0)
    if sequence.mask and tile.keys:
        stage_mask(plan, &tile, space)
    return tile


cdef inline void add_bias(const real* bias, Py_ssize_t keys, real* scores) noexcept nogil:
    cdef vec term
    cdef Py_ssize_t at
    for at from 0 <= at < keys by LANES:
        term = v_load(bias + at)
        v_store(scores + at, v_select(v_equal(term, v_all(-INFINITY)), term, v_load(scores + at) + term))


cdef inline out_of_line hide_keys(const Plan* plan, const Tile* tile, Matrix scores) noexcept nogil:
    """Apply the mask and causality. The lanes past the tile's last key are hidden too."""
    cdef Py_ssize_t i, at, seen, keys = tile.keys
    cdef real* line
    cdef Row row = tile.row
    if not (tile.has_hidden or tile.bias.values or keys % LANES):
        return
    for i in range(tile.rows):
        line = scores.values + i * scores.stride
        seen = max(min(keys_seen(plan, tile.sequence, row.token) - tile.key, keys), 0)
        if tile.bias.values:
            add_bias(tile.bias.values + i * tile.bias.stride, seen, line)
        for at from (seen & -LANES) <= at < keys by LANES:
            v_store(line + at, v_select(i_greater(i_all(seen - at), i_count()), v_load(line + at), v_all(-INFINITY)))
        next_row(plan, &row)


cdef inline out_of_line weigh_tokens(const Call* call, const Tile* tile, const TileSpace* space, Matrix weights,
                                     Matrix block, Py_ssize_t length, Matrix sums, bint add) noexcept nogil:
    """sums = weights @ block, or += that. The weights are laid out as the scores, and hidden keys' are 0."""
    cdef Matrix tokens = corner(block, tile.skipped, 0)
    if not tile.has_hidden or is_finite(tokens, tile.keys, length):
        multiply_rows(call.engine, weights.values, space.score_at, tile.rows, tile.keys, as_panels(tokens), 0, length,
                      sums, add)
        return
    if not add:
        clear_rows(sums, tile.rows, length)
    add_skipping_zeros(weights.values, weights.stride, 1, tile.rows, tile.keys, tokens, length, sums)
