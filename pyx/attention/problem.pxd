# Attention's shapes, and where its arrays have each sequence, head and token.
#
# The query heads that share a key head are a group. Their queries are the rows of one product, by token and then by
# head, so that the group reads its keys and values once.
from common.storage cimport Storage, element
from common.vector cimport real
from product.engine cimport Engine

cdef struct Strides:  # in elements
    Py_ssize_t token, head

cdef struct LeadingAxis:
    Py_ssize_t length
    Py_ssize_t query, key, value, mask  # strides, in elements

cdef struct Plan:  # from ndnn._cpu.attention
    Py_ssize_t sequences
    Py_ssize_t queries, keys  # of the longest sequence
    Py_ssize_t key_heads, group, depth, width
    bint causal
    Storage storage, y_storage, mask_storage
    Strides query, key, value, mask
    Py_ssize_t mask_key_stride, mask_itemsize
    Py_ssize_t tile_rows, block_keys
    Py_ssize_t box_rows, box_heads  # forward, the most in a task. The rows are whole tiles.
    Py_ssize_t parts, part_keys, part_rows
    bint reads_in_place  # keys and values, as too few rows use them to repay packing
    bint threaded

cdef struct Call:
    Plan plan
    const Engine* engine
    const LeadingAxis* axes  # innermost first
    Py_ssize_t axis_count
    const Py_ssize_t* starts  # of sequences that lie end to end, and then their end; or NULL
    const void* query
    const void* key
    const void* value
    const char* mask  # or NULL
    real scale
    void* y
    real* maxima  # the statistics: each query's largest score, or NULL
    real* totals  # and its sum of exp(score - maximum)

cdef struct Sequence:
    Py_ssize_t queries, keys
    Py_ssize_t first_query, first_key  # among the tokens of all sequences
    const void* query
    const void* key
    const void* value
    const char* mask

cdef struct Row:
    Py_ssize_t token
    Py_ssize_t key_head, member  # the query's head is that member of the key head's group


cdef inline void find_sequence(const Call* call, Py_ssize_t index, Sequence* sequence) noexcept nogil:
    cdef const Plan* plan = &call.plan
    cdef Py_ssize_t axis, place, start, query = 0, key = 0, value = 0, mask = 0
    if call.starts:
        start = call.starts[index]
        sequence.queries = sequence.keys = call.starts[index + 1] - start
        sequence.first_query = sequence.first_key = start
        query, key, value = start * plan.query.token, start * plan.key.token, start * plan.value.token
    else:
        sequence.queries, sequence.keys = plan.queries, plan.keys
        sequence.first_query, sequence.first_key = index * plan.queries, index * plan.keys
    for axis in range(call.axis_count):
        place = index % call.axes[axis].length
        index //= call.axes[axis].length
        query += place * call.axes[axis].query
        key += place * call.axes[axis].key
        value += place * call.axes[axis].value
        mask += place * call.axes[axis].mask
    sequence.query = element(call.query, query, plan.storage)
    sequence.key = element(call.key, key, plan.storage)
    sequence.value = element(call.value, value, plan.storage)
    sequence.mask = call.mask + mask * plan.mask_itemsize if call.mask else NULL


cdef inline Row find_row(const Plan* plan, Py_ssize_t key_head, Py_ssize_t row) noexcept nogil:
    return Row(token=row // plan.group, key_head=key_head, member=row % plan.group)


cdef inline void next_row(const Plan* plan, Row* row) noexcept nogil:
    row.member += 1
    if row.member == plan.group:
        row.token += 1
        row.member = 0


cdef inline Py_ssize_t row_offset(const Plan* plan, Row row, Strides strides) noexcept nogil:
    return row.token * strides.token + (row.key_head * plan.group + row.member) * strides.head


cdef inline Py_ssize_t row_number(const Plan* plan, const Sequence* sequence, Row row) noexcept nogil:
    """Its place in a dense array of (..., T, H)."""
    return ((sequence.first_query + row.token) * plan.key_heads + row.key_head) * plan.group + row.member


cdef inline Py_ssize_t keys_seen(const Plan* plan, const Sequence* sequence, Py_ssize_t token) noexcept nogil:
    """The end of the keys that a query sees, but for the mask. It is 0 or less if there are none."""
    return token + 1 + sequence.keys - sequence.queries if plan.causal else sequence.keys
