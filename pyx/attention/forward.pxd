# The forward pass, with a running softmax.
#
# A task takes a box of rows through the keys, a block at a time. Each row keeps its largest score so far, and its sums:
# the values weighed by exp(score - largest), and then a vector whose lanes add up to the total of those weights. When
# the largest score rises, the sums shrink to match. With too few boxes, the keys are cut into parts (split-K).
from libc.math cimport INFINITY, exp
from libc.string cimport memcpy, memset

from common.elementary cimport v_exp_of_negative
from common.integers cimport ceil_div
from common.regions cimport Regions, regions_at, take_region
from common.scratch cimport Scratch
from common.storage cimport NATIVE, Storage, element, for_storage, store
from common.tasks cimport Worker
from common.vector cimport LANES, out_of_line, real, v_all, v_highest, v_load, v_max, v_store, v_sum, vec
from product.dot cimport Dots, dots
from product.engine cimport Panels, packed_cells

from attention.operands cimport (Matrix, Tokens, clear_rows, corner, find_tokens, matrix, multiply_rows,
                                 pack_transposed, padded, stage_tokens)
from attention.problem cimport Call, Plan, Row, Sequence, find_row, find_sequence, keys_seen, next_row, row_number
from attention.tile cimport (LOWEST, Tile, TileSpace, find_tile, hide_keys, list_tile_rows, stage_queries, take_matrix,
                             take_tile_space, weigh_tokens)

cdef enum:
    SLAB_BLOCKS = 32  # summed in the compute type. Slabs and parts are added up in float64.

cdef struct Running:  # the softmax of some rows, over some keys
    real* largest  # finite, so that a hidden key's weight is 0 even if no key has been seen
    Matrix sums

cdef struct Forward:
    Call call
    Running parts  # by sequence, key head and part, then by row

cdef struct Box:  # its rows go by key head, and then as in a sequence
    Sequence sequence
    Py_ssize_t sequence_number, part
    Py_ssize_t key_head, key_heads
    Py_ssize_t row, rows  # of each key head

cdef struct ForwardSpace:
    TileSpace tile
    Matrix queries, values
    void* packed_keys
    Running running
    char* has_sums  # for each row of the box: whether they have been written
    real* wide_largest  # as `running`, for the slabs or parts so far
    double* wide_sums

cdef struct Block:  # ready to be multiplied
    Tokens keys
    Panels packed_keys
    Matrix values


cdef inline Py_ssize_t sums_length(const Plan* plan) noexcept nogil:
    return padded(plan.width) + LANES


cdef inline Scratch take_forward_space(const Call* call, void* memory, ForwardSpace* space) noexcept nogil:
    cdef const Plan* plan = &call.plan
    cdef Regions regions = regions_at(memory)
    cdef Py_ssize_t rows = plan.box_heads * plan.box_rows
    take_tile_space(call, &regions, &space.tile)
    space.queries = take_matrix(&regions, rows, padded(plan.depth))
    space.values = take_matrix(&regions, plan.block_keys, padded(plan.width))
    if not plan.reads_in_place:
        space.packed_keys = take_region(&regions, packed_cells(plan.depth, plan.block_keys) * sizeof(real))
    space.running.largest = <real*>take_region(&regions, rows * sizeof(real))
    space.running.sums = take_matrix(&regions, rows, sums_length(plan))
    space.has_sums = <char*>take_region(&regions, rows)
    if plan.parts > 1 or plan.part_keys > SLAB_BLOCKS * plan.block_keys:
        space.wide_largest = <real*>take_region(&regions, rows * sizeof(real))
        space.wide_sums = <double*>take_region(&regions, rows * sums_length(plan) * sizeof(double))
    return regions.scratch


cdef inline Running rows_from(Running running, Py_ssize_t row) noexcept nogil:
    return Running(largest=running.largest + row, sums=corner(running.sums, row, 0))


cdef inline real highest_score(const real* scores, Py_ssize_t keys, real earlier) noexcept nogil:
    """It passes over NaN, which reaches the result through its weight."""
    cdef vec even = v_all(earlier), odd = even
    cdef Py_ssize_t at = 0
    while at + LANES < keys:
        even = v_max(v_load(scores + at), even)
        odd = v_max(v_load(scores + at + LANES), odd)
        at += 2 * LANES
    if at < keys:
        even = v_max(v_load(scores + at), even)
    return v_highest(v_max(even, odd))


cdef inline out_of_line scores_to_weights(Matrix scores, Py_ssize_t rows, Py_ssize_t keys, Running running,
                                          bint has_sums) noexcept nogil:
    """The passes are apart so that one row's exponentials need not wait for its maximum."""
    cdef Py_ssize_t row, at, length = running.sums.stride
    cdef real* line
    cdef real* sums
    cdef real largest
    cdef vec shift, weight, total, shrink
    for row in range(rows):
        largest = highest_score(scores.values + row * scores.stride, keys, running.largest[row])
        if has_sums:
            sums = running.sums.values + row * length
            shrink = v_exp_of_negative(v_all(running.largest[row] - largest))
            for at from 0 <= at < length by LANES:
                v_store(sums + at, v_load(sums + at) * shrink)
        running.largest[row] = largest
    for row in range(rows):
        line = scores.values + row * scores.stride
        shift, total = v_all(running.largest[row]), v_all(0)
        for at from 0 <= at < keys by LANES:
            weight = v_exp_of_negative(v_load(line + at) - shift)
            v_store(line + at, weight)
            total = total + weight
        sums = running.sums.values + (row + 1) * length - LANES
        v_store(sums, total + v_load(sums) if has_sums else total)


cdef inline void prepare_block(const Call* call, const Sequence* sequence, Py_ssize_t key_head, Py_ssize_t key,
                               Py_ssize_t keys, const ForwardSpace* space, Block* block) noexcept nogil:
    cdef const Plan* plan = &call.plan
    cdef Tokens values = find_tokens(call, sequence.value, plan.value, key_head, key, keys, plan.width)
    block.keys = find_tokens(call, sequence.key, plan.key, key_head, key, keys, plan.depth)
    if not plan.reads_in_place:
        block.packed_keys = pack_transposed(call, block.keys, space.packed_keys)
    if plan.reads_in_place and plan.storage == NATIVE and plan.width % LANES == 0:
        block.values = matrix(values.values, values.stride)
    else:
        block.values = space.values
        stage_tokens(call, values, block.values)


cdef inline void attend_to_tile(const Call* call, const Tile* tile, const Block* block, Matrix queries, Running running,
                                bint has_sums, const TileSpace* space) noexcept nogil:
    cdef const Plan* plan = &call.plan
    cdef Matrix scores = space.scores
    cdef const void* keys = element(block.keys.values, tile.skipped * block.keys.stride, plan.storage)
    if plan.reads_in_place:
        dots(Dots(a=queries.values, a_stride=queries.stride, rows=tile.rows, b=keys, b_stride=block.keys.stride,
                  columns=tile.keys, depth=plan.depth, c=scores.values, c_stride=scores.stride, add=False),
             plan.storage)
    else:
        multiply_rows(call.engine, queries.values, space.query_at, tile.rows, plan.depth, block.packed_keys,
                      tile.skipped, tile.keys, scores, False)
    hide_keys(plan, tile, scores)
    scores_to_weights(scores, tile.rows, tile.keys, running, has_sums)
    weigh_tokens(call, tile, space, scores, block.values, plan.width, running.sums, has_sums)


cdef inline void attend_to_block(const Call* call, const Box* box, Py_ssize_t head, Py_ssize_t key, Py_ssize_t keys,
                                 const ForwardSpace* space) noexcept nogil:
    """`head` counts the box's key heads."""
    cdef const Plan* plan = &call.plan
    cdef Py_ssize_t row, at, tile_rows = plan.tile_rows
    cdef bint is_prepared = False
    cdef Block block
    cdef Tile tile
    for row from 0 <= row < box.rows by tile_rows:
        tile = find_tile(plan, &box.sequence, find_row(plan, box.key_head + head, box.row + row),
                         min(tile_rows, box.rows - row), key, keys, &space.tile)
        if not tile.keys:
            continue
        if not is_prepared:
            prepare_block(call, &box.sequence, box.key_head + head, key, keys, space, &block)
            is_prepared = True
        at = head * box.rows + row
        attend_to_tile(call, &tile, &block, corner(space.queries, at, 0), rows_from(space.running, at),
                       space.has_sums[at], &space.tile)
        memset(space.has_sums + at, True, tile.rows)


cdef inline out_of_line attend_to_slab(const Call* call, const Box* box, Py_ssize_t first, Py_ssize_t stop,
                                       const ForwardSpace* space) noexcept nogil:
    """Leave the softmax over those keys in `space.running`."""
    cdef Py_ssize_t key, head, row, block_keys = call.plan.block_keys, rows = box.key_heads * box.rows
    memset(space.has_sums, False, rows)
    for row in range(rows):
        space.running.largest[row] = LOWEST
    for key from first <= key < stop by block_keys:
        for head in range(box.key_heads):
            attend_to_block(call, box, head, key, min(block_keys, stop - key), space)
    for row in range(rows):
        if not space.has_sums[row]:
            clear_rows(corner(space.running.sums, row, 0), 1, space.running.sums.stride)


cdef inline out_of_line add_to_wide(Running more, Py_ssize_t first_row, Py_ssize_t rows, bint is_first,
                                    const ForwardSpace* space) noexcept nogil:
    cdef Py_ssize_t row, at, length = more.sums.stride
    cdef real* largest = space.wide_largest + first_row
    cdef double* wide
    cdef const real* sums
    cdef double rise, old_factor, new_factor
    for row in range(rows):
        wide, sums = space.wide_sums + (first_row + row) * length, more.sums.values + row * length
        if is_first:
            largest[row] = more.largest[row]
            memset(wide, 0, length * sizeof(double))
        rise = <double>more.largest[row] - largest[row]
        old_factor = exp(-rise) if rise > 0 else 1
        new_factor = exp(rise) if rise < 0 else 1
        largest[row] = max(largest[row], more.largest[row])
        for at in range(length):
            wide[at] = wide[at] * old_factor + sums[at] * new_factor


cdef inline out_of_line narrow(Py_ssize_t rows, const ForwardSpace* space) noexcept nogil:
    cdef Py_ssize_t at
    memcpy(space.running.largest, space.wide_largest, rows * sizeof(real))
    for at in range(rows * space.running.sums.stride):
        space.running.sums.values[at] = <real>space.wide_sums[at]


cdef inline void attend(const Call* call, const Box* box, const ForwardSpace* space) noexcept nogil:
    """Leave the softmax over the box's part of the keys in `space.running`."""
    cdef const Plan* plan = &call.plan
    cdef Py_ssize_t head, start, slab = SLAB_BLOCKS * plan.block_keys, rows = box.key_heads * box.rows
    cdef Py_ssize_t first = box.part * plan.part_keys, last_token = (box.row + box.rows - 1) // plan.group
    cdef Py_ssize_t stop = min(first + plan.part_keys, keys_seen(plan, &box.sequence, last_token))
    list_tile_rows(plan, &space.tile)
    for head in range(box.key_heads):
        stage_queries(call, &box.sequence, find_row(plan, box.key_head + head, box.row), box.rows,
                      corner(space.queries, head * box.rows, 0))
    if stop - first <= slab:
        attend_to_slab(call, box, first, stop, space)
        return
    for start from first <= start < stop by slab:
        attend_to_slab(call, box, start, min(start + slab, stop), space)
        add_to_wide(space.running, 0, rows, start == first, space)
    narrow(rows, space)


cdef inline void emit_rows(const Call* call, const Box* box, Running running, Storage storage) noexcept nogil:
    cdef const Plan* plan = &call.plan
    cdef Py_ssize_t head, _, at, number, width = plan.width
    cdef const real* sums
    cdef real total
    cdef vec factor
    cdef Row row
    for head in range(box.key_heads):
        row = find_row(plan, box.key_head + head, box.row)
        for _ in range(box.rows):
            sums, number = running.sums.values, row_number(plan, &box.sequence, row)
            total = v_sum(v_load(sums + padded(width)))
            factor = v_all(1 / total if total != 0 else 0)
            for at from 0 <= at < width by LANES:
                store(call.y, number * width + at, v_load(sums + at) * factor, width - at, storage)
            if call.maxima:
                # A row that sees no key has a total of 0, and gets -inf. One whose total is NaN gets NaN.
                call.maxima[number] = running.largest[0] if total > 0 else -INFINITY + total
                call.totals[number] = total
            running = rows_from(running, 1)
            next_row(plan, &row)


cdef inline out_of_line emit(const Call* call, const Box* box, Running running) noexcept nogil:
    for_storage(call.plan.y_storage, emit_rows, call, box, running)


cdef inline Py_ssize_t boxes_down(const Plan* plan) noexcept nogil:
    return ceil_div(plan.queries * plan.group, plan.box_rows)


cdef inline Py_ssize_t boxes_across(const Plan* plan) noexcept nogil:
    return ceil_div(plan.key_heads, plan.box_heads)


cdef inline Py_ssize_t box_count(const Plan* plan) noexcept nogil:
    return plan.sequences * boxes_across(plan) * boxes_down(plan)


cdef inline bint find_box(const Call* call, Py_ssize_t index, Py_ssize_t parts, Box* box) noexcept nogil:
    """False if the sequence is too short to have it. The last rows come first, as they may see the most keys."""
    cdef const Plan* plan = &call.plan
    cdef Py_ssize_t down = boxes_down(plan), across = boxes_across(plan)
    box.row = (down - 1 - index % down) * plan.box_rows
    index //= down
    box.key_head = index % across * plan.box_heads
    index //= across
    box.part, box.sequence_number = index % parts, index // parts
    find_sequence(call, box.sequence_number, &box.sequence)
    box.key_heads = min(plan.box_heads, plan.key_heads - box.key_head)
    box.rows = min(plan.box_rows, box.sequence.queries * plan.group - box.row)
    return box.rows > 0


cdef inline Running saved_part(const Forward* job, const Box* box, Py_ssize_t head, Py_ssize_t part) noexcept nogil:
    cdef const Plan* plan = &job.call.plan
    cdef Py_ssize_t number = (box.sequence_number * plan.key_heads + box.key_head + head) * plan.parts + part
    return rows_from(job.parts, number * plan.queries * plan.group + box.row)


cdef inline out_of_line forward_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Forward* job = <const Forward*>context
    cdef ForwardSpace space
    cdef Box box
    cdef Running found, saved
    cdef Py_ssize_t head
    if not find_box(&job.call, index, job.call.plan.parts, &box):
        return
    take_forward_space(&job.call, worker.scratch, &space)
    attend(&job.call, &box, &space)
    if job.call.plan.parts == 1:
        emit(&job.call, &box, space.running)
        return
    for head in range(box.key_heads):
        found, saved = rows_from(space.running, head * box.rows), saved_part(job, &box, head, box.part)
        memcpy(saved.largest, found.largest, box.rows * sizeof(real))
        memcpy(saved.sums.values, found.sums.values, box.rows * found.sums.stride * sizeof(real))


cdef inline out_of_line add_parts_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Forward* job = <const Forward*>context
    cdef ForwardSpace space
    cdef Box box
    cdef Py_ssize_t head, part
    if not find_box(&job.call, index, 1, &box):
        return
    take_forward_space(&job.call, worker.scratch, &space)
    for head in range(box.key_heads):
        for part in range(job.call.plan.parts):
            add_to_wide(saved_part(job, &box, head, part), head * box.rows, box.rows, part == 0, &space)
    narrow(box.key_heads * box.rows, &space)
    emit(&job.call, &box, space.running)
