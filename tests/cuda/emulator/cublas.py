"""cuBLAS's `gemmEx`, from its manual: column-major operands, and the same refusals."""

import ctypes

import numpy as np

from . import machine

_TYPES = {0: np.float32, 1: np.float64, 2: np.float16}
_FAST_TF32 = 77
# The types of A, B and C, and the compute type.
_SUPPORTED = {(2, 2, 0, 68), (0, 0, 0, 68), (0, 0, 0, _FAST_TF32), (1, 1, 1, 70)}
_TF32_BITS = np.uint32(0xFFFFE000)  # the sign, the exponent, and 10 bits of the fraction


def get_handle():
    return machine.current.device


def _matrix(address, dtype, rows, columns, leading):
    if leading < rows:
        raise machine.EmulatorError(f"CUBLAS_STATUS_INVALID_VALUE: a leading dimension of {leading} for {rows} rows")
    item = np.dtype(dtype).itemsize
    memory = (ctypes.c_char * (((columns - 1) * leading + rows) * item)).from_address(address)
    return np.ndarray((rows, columns), dtype, memory, strides=(item, leading * item))


def _in_tf32(matrix):
    """Cut off towards zero, which is the worst that a tensor core may do."""
    return (matrix.view(np.uint32) & _TF32_BITS).view(np.float32)


def gemmEx(
    handle, transa, transb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algo, /
):
    machine.check_current(handle)
    if (a_type, b_type, c_type, compute) not in _SUPPORTED or algo != -1:
        raise machine.EmulatorError("CUBLAS_STATUS_NOT_SUPPORTED, or a mode that rounds early")
    if max(m, n, k, lda, ldb, ldc) >= 2**31:
        raise OverflowError("value too large to convert to int")
    if not machine.settings.run:
        return
    wide = _TYPES[c_type]
    left = _matrix(a, _TYPES[a_type], k, m, lda).T if transa else _matrix(a, _TYPES[a_type], m, k, lda)
    right = _matrix(b, _TYPES[b_type], n, k, ldb).T if transb else _matrix(b, _TYPES[b_type], k, n, ldb)
    if compute == _FAST_TF32:
        left, right = _in_tf32(left), _in_tf32(right)
    result = _matrix(c, wide, m, n, ldc)
    alpha, beta = (_matrix(address, wide, 1, 1, 1)[0, 0] for address in (alpha, beta))
    total = np.zeros((m, n), wide)
    with np.errstate(all="ignore"):
        for column, row in zip(left.T.astype(wide), right.astype(wide), strict=True):  # in the worst order it may use
            total += np.outer(column, row)
        result[...] = alpha * total + (beta * result if beta else 0)
