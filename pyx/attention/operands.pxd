# The operands of attention's products, and those products, which the engine makes.
from common.move cimport move_in, plain_move
from common.storage cimport Storage, element, load
from common.vector cimport LANES, out_of_line, real, v_all, v_fma, v_load, v_store, v_sum, vec
from product.engine cimport CHUNK, Engine, Panels, Product, Run, Unpacked, new_product, panels_at
from product.pack cimport from_columns
from product.registers cimport PANEL

from attention.problem cimport Call, Strides

cdef struct Matrix:  # of the compute type. Its rows are whole vectors.
    real* values
    Py_ssize_t stride

cdef struct Tokens:  # neighbouring keys or values of one head, in the user's array
    const void* values
    Py_ssize_t stride, count, length


cdef inline Matrix matrix(const void* values, Py_ssize_t stride) noexcept nogil:
    return Matrix(values=<real*>values, stride=stride)


cdef inline Matrix corner(Matrix whole, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return matrix(whole.values + row * whole.stride + column, whole.stride)


cdef inline Py_ssize_t padded(Py_ssize_t length) noexcept nogil:
    return (length + LANES - 1) & -LANES


cdef inline Tokens find_tokens(const Call* call, const void* sequence, Strides strides, Py_ssize_t head,
                               Py_ssize_t first, Py_ssize_t count, Py_ssize_t length) noexcept nogil:
    cdef const void* start = element(sequence, first * strides.token + head * strides.head, call.plan.storage)
    return Tokens(values=start, stride=strides.token, count=count, length=length)


cdef inline void stage_tokens(const Call* call, Tokens tokens, Matrix target) noexcept nogil:
    move_in(plain_move(tokens.values, tokens.stride, target.values, target.stride, tokens.count, tokens.length), False,
            call.plan.storage)


cdef inline Panels pack_transposed(const Call* call, Tokens tokens, void* cells) noexcept nogil:
    """Each token becomes a column. With one tap, the packer needs no room."""
    cdef Unpacked b = from_columns(tokens.values, call.plan.storage, tokens.stride, tokens.length, 1, tokens.count)
    cdef Panels panels = panels_at(cells, tokens.length, tokens.count)
    call.engine.pack(&b, call.engine.format_for(tokens.length), panels, NULL)
    return panels


cdef inline void stage_row(const void* source, Py_ssize_t length, real factor, real* target,
                           Storage storage) noexcept nogil:
    cdef Py_ssize_t at
    for at from 0 <= at < length by LANES:
        v_store(target + at, load(source, at, length - at, storage) * v_all(factor))


cdef inline Panels as_panels(Matrix b) noexcept nogil:
    cdef Panels panels = panels_at(b.values, 0, 0)
    panels.panel_stride = PANEL
    panels.row_stride = panels.last_row_stride = b.stride
    return panels


cdef inline void list_rows(Py_ssize_t* row_at, Py_ssize_t rows, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(rows):
        row_at[row] = row * stride


cdef inline out_of_line multiply_rows(const Engine* engine, const real* a, const Py_ssize_t* row_at, Py_ssize_t rows,
                                      Py_ssize_t terms, Panels b, Py_ssize_t first_column, Py_ssize_t columns, Matrix c,
                                      bint add) noexcept nogil:
    """C = A @ B, or C += that. `first_column`, of B, starts a panel."""
    cdef Run run
    cdef Product p = new_product(a, row_at, rows, &run, engine.format_for(terms), b, columns, c.values)
    cdef Py_ssize_t done
    p.b_column, p.c_stride = first_column, c.stride
    for done from 0 <= done < terms by CHUNK:
        run = Run(start=done, length=min(terms - done, <Py_ssize_t>CHUNK))
        p.b_row = done
        engine.multiply(&p, run.length, add or done > 0, NULL)


cdef inline bint is_finite(Matrix m, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """It may say no for numbers so large that their sum is not."""
    cdef vec total = v_all(0), of_row
    cdef Py_ssize_t row, at
    for row in range(rows):
        of_row = v_all(0)
        for at from 0 <= at < columns by LANES:
            of_row = of_row + v_load(m.values + row * m.stride + at)
        total = total + of_row
    return v_sum(total) * 0 == 0


cdef inline out_of_line add_skipping_zeros(const real* a, Py_ssize_t row_step, Py_ssize_t term_step, Py_ssize_t rows,
                                           Py_ssize_t terms, Matrix b, Py_ssize_t columns, Matrix c) noexcept nogil:
    """C += A @ B, without the terms whose weight in A is 0. So a hidden NaN or infinity in B plays no part."""
    cdef Py_ssize_t row, term, at
    cdef real weight
    cdef real* target
    cdef vec total
    for row in range(rows):
        for at from 0 <= at < columns by LANES:
            total = v_all(0)
            for term in range(terms):
                weight = a[row * row_step + term * term_step]
                if weight != 0:
                    total = v_fma(v_all(weight), v_load(b.values + term * b.stride + at), total)
            target = c.values + row * c.stride + at
            v_store(target, v_load(target) + total)


cdef inline out_of_line clear_rows(Matrix m, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t row, at
    for row in range(rows):
        for at from 0 <= at < columns by LANES:
            v_store(m.values + row * m.stride + at, v_all(0))
