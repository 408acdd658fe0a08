# The gradients. Each tile's weights are made again from the statistics, and five products follow from them:
#
#     weights = exp(queries @ keys.T - largest) / total        dvalues += weights.T @ dy
#     dscores = weights * (dy @ values.T - sum(dy * y))        dkeys += dscores.T @ queries
#                                                              dqueries += dscores @ keys
#
# A task has one part of a key head's rows and one part of its keys, and adds to the gradients of both. So tasks go in
# rounds, in which no two share a part. With three parts, these are the rounds:
#
#               keys
#             0  2  1
#      rows   1  0  2
#             2  1  0
from libc.math cimport INFINITY
from libc.string cimport memset

from common.elementary cimport v_exp_of_negative
from common.integers cimport ceil_div, round_up
from common.regions cimport Regions, regions_at, take_region
from common.scratch cimport Scratch
from common.storage cimport NATIVE, Storage, element, for_storage, load, store
from common.tasks cimport Worker
from common.vector cimport (LANES, ivec, out_of_line, real, v_all, v_equal, v_fma, v_greater, v_load, v_min, v_select,
                            v_store, v_sum, vec)
from product.engine cimport Outer, Panels, Run, packed_cells
from product.registers cimport PANEL

from attention.operands cimport (Matrix, Tokens, add_skipping_zeros, corner, find_tokens, is_finite, list_rows, matrix,
                                 multiply_rows, pack_transposed, padded, stage_row, stage_tokens)
from attention.problem cimport Call, Plan, Row, Sequence, find_row, find_sequence, next_row, row_number
from attention.tile cimport (Tile, TileSpace, find_tile, hide_keys, list_tile_rows, stage_queries, take_matrix,
                             take_tile_space, weigh_tokens)

cdef enum:
    SLAB_TILES = 64  # whose sums for a key are added in the compute type. Slabs are added up in float64.

cdef struct Backward:
    Call call  # whose y is of the compute type
    const void* dy
    real* dquery  # each of the three is dense, or NULL if it is not wanted
    real* dkey
    real* dvalue
    real* dy_dot_y  # for each query. The first round works it out.
    Py_ssize_t round

cdef struct Cell:  # a task's share
    Sequence sequence
    Py_ssize_t key_head
    Py_ssize_t first_row, stop_row, first_key, stop_key

cdef struct KeySums:  # the gradient of a block of keys or values, in panels
    real* sums
    double* slabs
    Py_ssize_t panel_stride, length

cdef struct BackwardSpace:
    TileSpace tile
    Matrix queries, dy, dscores, dqueries, keys
    Py_ssize_t* dy_at
    void* packed_keys
    void* packed_values
    KeySums dkeys, dvalues

cdef struct PackedBlock:
    Panels keys, values


cdef inline bint has_slabs(const Plan* plan) noexcept nogil:
    return plan.part_rows > SLAB_TILES * plan.tile_rows


cdef inline KeySums take_key_sums(const Plan* plan, Regions* regions, Py_ssize_t length) noexcept nogil:
    cdef KeySums gradient
    cdef Py_ssize_t size = plan.block_keys * round_up(length, PANEL)
    gradient.panel_stride, gradient.length = plan.block_keys * PANEL, length
    gradient.sums = <real*>take_region(regions, size * sizeof(real))
    gradient.slabs = <double*>take_region(regions, size * sizeof(double)) if has_slabs(plan) else NULL
    return gradient


cdef inline Scratch take_backward_space(const Call* call, void* memory, BackwardSpace* space) noexcept nogil:
    cdef const Plan* plan = &call.plan
    cdef Regions regions = regions_at(memory)
    take_tile_space(call, &regions, &space.tile)
    space.queries = take_matrix(&regions, plan.tile_rows, padded(plan.depth))
    space.dy = take_matrix(&regions, plan.tile_rows, padded(plan.width))
    space.dscores = take_matrix(&regions, plan.tile_rows, space.tile.scores.stride)
    space.dqueries = take_matrix(&regions, plan.tile_rows, padded(plan.depth))
    space.keys = take_matrix(&regions, plan.block_keys, padded(plan.depth))
    space.dy_at = <Py_ssize_t*>take_region(&regions, plan.tile_rows * sizeof(Py_ssize_t))
    space.packed_keys = take_region(&regions, packed_cells(plan.depth, plan.block_keys) * sizeof(real))
    space.packed_values = take_region(&regions, packed_cells(plan.width, plan.block_keys) * sizeof(real))
    space.dkeys = take_key_sums(plan, &regions, plan.depth)
    space.dvalues = take_key_sums(plan, &regions, plan.width)
    return regions.scratch


cdef inline bint needs_dscores(const Backward* job) noexcept nogil:
    return job.dquery != NULL or job.dkey != NULL


cdef inline void start_rows(const Backward* job, const Cell* cell, Storage storage) noexcept nogil:
    """Work out `dy_dot_y`, and clear the queries' gradients."""
    cdef const Plan* plan = &job.call.plan
    cdef Py_ssize_t _, at, number, width = plan.width, depth = plan.depth
    cdef Row row = find_row(plan, cell.key_head, cell.first_row)
    cdef vec total
    for _ in range(cell.first_row, cell.stop_row):
        number = row_number(plan, &cell.sequence, row)
        total = v_all(0)
        for at from 0 <= at < width by LANES:
            total = v_fma(load(job.dy, number * width + at, width - at, storage),
                          load(job.call.y, number * width + at, width - at, NATIVE), total)
        job.dy_dot_y[number] = v_sum(total)
        if job.dquery:
            for at from 0 <= at < depth by LANES:
                store(job.dquery, number * depth + at, v_all(0), depth - at, NATIVE)
        next_row(plan, &row)


cdef inline void stage_dy(const Backward* job, const Tile* tile, Matrix target, Storage storage) noexcept nogil:
    cdef const Plan* plan = &job.call.plan
    cdef Py_ssize_t i
    cdef Row row = tile.row
    for i in range(tile.rows):
        stage_row(element(job.dy, row_number(plan, tile.sequence, row) * plan.width, storage), plan.width, 1,
                  target.values + i * target.stride, storage)
        next_row(plan, &row)


cdef inline void weigh_scores(const Backward* job, const Tile* tile, const BackwardSpace* space,
                              bint with_dscores) noexcept nogil:
    """The scores become the weights, and dy @ values.T becomes dscores. Both are 0 for a hidden key."""
    cdef const Plan* plan = &job.call.plan
    cdef Py_ssize_t i, at, number, keys = tile.keys
    cdef Row row = tile.row
    cdef real* scores
    cdef real* dscores
    cdef vec largest, share, sole, mean, score, weight
    cdef ivec is_hidden
    for i in range(tile.rows):
        number = row_number(plan, tile.sequence, row)
        largest, share = v_all(job.call.maxima[number]), v_all(1 / job.call.totals[number])
        # A key that has all the weight has a dscore of 0. Working that out would leave only rounding errors.
        sole = v_all(0.5 if job.call.totals[number] == 1 else INFINITY)
        mean = v_all(job.dy_dot_y[number])
        scores, dscores = corner(space.tile.scores, i, 0).values, corner(space.dscores, i, 0).values
        for at from 0 <= at < keys by LANES:
            score = v_load(scores + at)
            is_hidden = v_equal(score, v_all(-INFINITY))
            # A score may pass the largest, if the forward pass rounded it another way.
            weight = v_exp_of_negative(v_min(v_all(0), score - largest)) * share
            v_store(scores + at, v_select(is_hidden, v_all(0), weight))
            if with_dscores:
                weight = v_select(v_greater(weight, sole), v_all(0), weight)
                v_store(dscores + at, v_select(is_hidden, v_all(0), weight * (v_load(dscores + at) - mean)))
        next_row(plan, &row)


cdef inline out_of_line add_to_keys(const Call* call, const Tile* tile, const TileSpace* space, Matrix weights,
                                    Matrix rows, const Py_ssize_t* row_at, KeySums gradient) noexcept nogil:
    """gradient += weights.T @ rows."""
    cdef real* sums = gradient.sums + tile.skipped * PANEL
    cdef Run run = Run(start=0, length=tile.keys)
    cdef Py_ssize_t column
    cdef Outer p
    if tile.has_hidden and not is_finite(rows, tile.rows, gradient.length):
        for column from 0 <= column < gradient.length by PANEL:
            add_skipping_zeros(weights.values, 1, weights.stride, tile.keys, tile.rows, corner(rows, 0, column),
                               min(gradient.length - column, <Py_ssize_t>PANEL),
                               matrix(sums + column // PANEL * gradient.panel_stride, PANEL))
        return
    memset(&p, 0, sizeof(p))
    p.a, p.a_at, p.runs = weights.values, space.score_at, &run
    p.b, p.b_at, p.terms = rows.values, row_at, tile.rows
    p.rows, p.vectors = tile.keys, ceil_div(gradient.length, LANES)
    p.c, p.panel_stride, p.add = sums, gradient.panel_stride, True
    call.engine.multiply_outer(&p)


cdef inline void add_to_queries(const Backward* job, const Tile* tile, const BackwardSpace* space) noexcept nogil:
    cdef const Plan* plan = &job.call.plan
    cdef Py_ssize_t i, at, depth = plan.depth
    cdef Row row = tile.row
    cdef vec scale = v_all(job.call.scale)
    cdef const real* sums
    cdef real* target
    weigh_tokens(&job.call, tile, &space.tile, space.dscores, space.keys, depth, space.dqueries, False)
    for i in range(tile.rows):
        sums, target = corner(space.dqueries, i, 0).values, job.dquery + row_number(plan, tile.sequence, row) * depth
        for at from 0 <= at < depth by LANES:
            store(target, at, v_fma(v_load(sums + at), scale, load(target, at, depth - at, NATIVE)), depth - at, NATIVE)
        next_row(plan, &row)


cdef inline out_of_line take_tile_back(const Backward* job, const Tile* tile, const PackedBlock* block,
                                       const BackwardSpace* space) noexcept nogil:
    cdef const Call* call = &job.call
    cdef const Plan* plan = &call.plan
    cdef Matrix scores = space.tile.scores
    stage_queries(call, tile.sequence, tile.row, tile.rows, space.queries)
    for_storage(plan.storage, stage_dy, job, tile, space.dy)
    multiply_rows(call.engine, space.queries.values, space.tile.query_at, tile.rows, plan.depth, block.keys,
                  tile.skipped, tile.keys, scores, False)
    hide_keys(plan, tile, scores)
    if needs_dscores(job):
        multiply_rows(call.engine, space.dy.values, space.dy_at, tile.rows, plan.width, block.values, tile.skipped,
                      tile.keys, space.dscores, False)
    weigh_scores(job, tile, space, needs_dscores(job))
    if job.dvalue:
        add_to_keys(call, tile, &space.tile, scores, space.dy, space.dy_at, space.dvalues)
    if job.dkey:
        add_to_keys(call, tile, &space.tile, space.dscores, space.queries, space.tile.query_at, space.dkeys)
    if job.dquery:
        add_to_queries(job, tile, space)


cdef inline out_of_line clear_key_sums(KeySums gradient, Py_ssize_t keys) noexcept nogil:
    cdef Py_ssize_t panel
    for panel in range(ceil_div(gradient.length, PANEL)):
        memset(gradient.sums + panel * gradient.panel_stride, 0, keys * PANEL * sizeof(real))
        if gradient.slabs:
            memset(gradient.slabs + panel * gradient.panel_stride, 0, keys * PANEL * sizeof(double))


cdef inline out_of_line end_slab(KeySums gradient, Py_ssize_t keys, bint is_last) noexcept nogil:
    """Add the sums to the slabs. They start again from 0, or after the last slab they become the total."""
    cdef Py_ssize_t panel, at
    for panel in range(ceil_div(gradient.length, PANEL)):
        for at in range(panel * gradient.panel_stride, panel * gradient.panel_stride + keys * PANEL):
            gradient.slabs[at] += gradient.sums[at]
            gradient.sums[at] = <real>gradient.slabs[at] if is_last else 0


cdef inline out_of_line emit_key_sums(const Backward* job, const Cell* cell, Py_ssize_t key, Py_ssize_t keys,
                                      KeySums gradient, real* result) noexcept nogil:
    cdef Py_ssize_t i, length = gradient.length, key_heads = job.call.plan.key_heads
    cdef real* target = result + ((cell.sequence.first_key + key) * key_heads + cell.key_head) * length
    cdef size_t at
    cdef vec total
    if gradient.slabs:
        end_slab(gradient, keys, True)
    for i in range(keys):
        for at from 0 <= at < <size_t>length by LANES:
            total = v_load(gradient.sums + at // PANEL * gradient.panel_stride + i * PANEL + at % PANEL)
            if job.round:
                total = total + load(target, at, length - at, NATIVE)
            store(target, at, total, length - at, NATIVE)
        target += key_heads * length


cdef inline void pack_block(const Backward* job, const Cell* cell, Py_ssize_t key, Py_ssize_t keys,
                            const BackwardSpace* space, PackedBlock* block) noexcept nogil:
    cdef const Call* call = &job.call
    cdef const Plan* plan = &call.plan
    cdef Tokens tokens = find_tokens(call, cell.sequence.key, plan.key, cell.key_head, key, keys, plan.depth)
    if job.dquery:
        stage_tokens(call, tokens, space.keys)
    block.keys = pack_transposed(call, tokens, space.packed_keys)
    if needs_dscores(job):
        tokens = find_tokens(call, cell.sequence.value, plan.value, cell.key_head, key, keys, plan.width)
        block.values = pack_transposed(call, tokens, space.packed_values)


cdef inline void take_block_back(const Backward* job, const Cell* cell, Py_ssize_t key, Py_ssize_t keys,
                                 const BackwardSpace* space) noexcept nogil:
    cdef const Plan* plan = &job.call.plan
    cdef Py_ssize_t row, tiles = 0, tile_rows = plan.tile_rows
    cdef PackedBlock block
    cdef Tile tile
    for row from cell.first_row <= row < cell.stop_row by tile_rows:
        tile = find_tile(plan, &cell.sequence, find_row(plan, cell.key_head, row), min(tile_rows, cell.stop_row - row),
                         key, keys, &space.tile)
        if not tile.keys:
            continue
        if tiles == 0:
            pack_block(job, cell, key, keys, space, &block)
            clear_key_sums(space.dkeys, keys)
            clear_key_sums(space.dvalues, keys)
        elif tiles % SLAB_TILES == 0:
            end_slab(space.dkeys, keys, False)
            end_slab(space.dvalues, keys, False)
        take_tile_back(job, &tile, &block, space)
        tiles += 1
    if tiles == 0:
        if job.round:
            return
        clear_key_sums(space.dkeys, keys)  # the first round must write every key's gradient
        clear_key_sums(space.dvalues, keys)
    if job.dkey:
        emit_key_sums(job, cell, key, keys, space.dkeys, job.dkey)
    if job.dvalue:
        emit_key_sums(job, cell, key, keys, space.dvalues, job.dvalue)


cdef inline void find_cell(const Backward* job, Py_ssize_t index, Cell* cell) noexcept nogil:
    cdef const Plan* plan = &job.call.plan
    cdef Py_ssize_t key_part = index % plan.parts, row_part = (key_part + job.round) % plan.parts
    index //= plan.parts
    cell.key_head = index % plan.key_heads
    find_sequence(&job.call, index // plan.key_heads, &cell.sequence)
    cell.first_row, cell.first_key = row_part * plan.part_rows, key_part * plan.part_keys
    cell.stop_row = min(cell.first_row + plan.part_rows, cell.sequence.queries * plan.group)
    cell.stop_key = min(cell.first_key + plan.part_keys, cell.sequence.keys)


cdef inline out_of_line backward_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Backward* job = <const Backward*>context
    cdef const Plan* plan = &job.call.plan
    cdef Py_ssize_t key, block_keys = plan.block_keys
    cdef BackwardSpace space
    cdef Cell cell
    find_cell(job, index, &cell)
    take_backward_space(&job.call, worker.scratch, &space)
    list_tile_rows(plan, &space.tile)
    list_rows(space.dy_at, plan.tile_rows, space.dy.stride)
    if job.round == 0:
        for_storage(plan.storage, start_rows, job, &cell)
    for key from cell.first_key <= key < cell.stop_key by block_keys:
        take_block_back(job, &cell, key, min(block_keys, cell.stop_key - key), &space)
