"""The fully connected operator: cuBLAS and an epilogue, or one fused launch where the second would cost more."""

from __future__ import annotations

import cupy
import numpy as np

from .._core.device import Kernel
from .._core.epilogue import PLAIN
from .._core.geometry import ceil_div
from .._core.problems import Axis, ConvProblem, FCProblem, WeightGradientProblem
from .._core.types import FLOAT16, FLOAT32, FLOAT64, WIDE, Array, DType
from .._core.weights import Weights
from .activation import activation_constants, activation_sizes
from .conv import gemm, weight_gradient
from .conv.shape import ConvShape
from .epilogue import EPILOGUE, plan_finish
from .machine import SECTOR_BYTES
from .repack import Loop, repacked
from .runtime.device import LARGEST_INT, CudaDevice
from .runtime.launch import Divisor, Launch, note_step, widest_vector
from .runtime.teams import TOTAL, Teams

_SMALL_PRODUCT = 2**15  # multiplications for each multiprocessor, which take about as long as a second launch
_LONG_SUM, _FEW_LINES = 2**15, 16  # such a product is bound by memory, so float64 totals are affordable
_SHALLOW = {FLOAT16: 256, FLOAT32: 128, FLOAT64: 0}  # depths at which another pass over y outweighs the product

# From cublas_api.h and library_types.h. CUBLAS_COMPUTE_32F with the default algorithm never rounds to TF32.
_AS_STORED, _TRANSPOSED, _DEFAULT_ALGORITHM = 0, 1, -1
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2}
_COMPUTE_TYPES = {FLOAT32: 68, FLOAT64: 70}
_COMPUTE_IN_TF32 = 77  # CUBLAS_COMPUTE_32F_FAST_TF32
_ZERO_AND_ONE = {dtype: np.array([0, 1], dtype) for dtype in _COMPUTE_TYPES}
# cuBLAS may add a sum's terms one after another, and on flat data their roundings all go one way. So it gets pieces
# that keep the bound even then, and only so many of them go into one partial sum.
_DEEPEST = {FLOAT16: gemm.TENSOR_CORE_TERMS, FLOAT32: 2**9, FLOAT64: 2**14}
_PIECES_IN_A_SPLIT = 64
_FEW_PIECES = 2  # each is a launch that reads and writes all of y, which in a weight's gradient seldom fills the device

_DOT_PRODUCTS = r"""
constexpr int TERMS = 8;  // loaded together, and added up before they join the float64 total

// A team sums each element of y straight from memory, with no reuse. weight has strides `down` and `across`, in
// elements. The columns of y are the teams' columns where weight's rows are contiguous, and otherwise part of the job.
// With `bare`, the sums go there, with no epilogue.
KERNEL(LARGEST_TEAM) dot_products(const Sizes p, const T* __restrict__ x, const T* __restrict__ weight,
                                  long long down, long long across, Wide* bare, EPILOGUE_LIST) {
  const Share share(p);
  const Index at = share.job * p.width + share.column;
  Index row = at;
  const Index column = p.columns.peel(row);
  x += X_TRANSPOSED ? row : row * p.steps, weight += column * across;
  Total total = {};
  for (Index step = share.first; step < share.stop; step += TERMS * p.members) {
    Wide sum = 0;
    EACH(term, TERMS) {
      const Index k = step + term * p.members, safe = k < share.stop ? k : step;
      const Wide product = Wide(x[X_TRANSPOSED ? safe * p.rows : safe]) * Wide(weight[safe * down]);
      sum += k < share.stop ? product : 0;
    }
    total.value += sum;
  }
  total = merged_in_team(p, total);
  if (!share.leader) return;
  if (bare) bare[at] = Wide(total.value);
  else EPILOGUE.write(Vector<Wide, 1>{{Wide(total.value)}}, at, column);
}
"""


def _result_type(problem: FCProblem) -> DType:
    return WIDE[problem.dtype] if problem.wide_result else problem.dtype


def _plan_finish(device: CudaDevice, problem: FCProblem, splits: int) -> Launch:
    rows, columns, dtype = problem.rows, problem.columns, _result_type(problem)
    return plan_finish(device, dtype, problem.epilogue, outer=rows, channels=columns, inner=1, splits=splits)


def _plan_dot_products(device: CudaDevice, problem: FCProblem) -> Kernel:
    dtype, rows, depth, columns = problem.dtype, problem.rows, problem.depth, problem.columns
    item = dtype.itemsize

    def launch(jobs: int, width: int) -> Launch:
        teams = Teams.whole(device, jobs, depth, width, SECTOR_BYTES // item)
        sizes = {"rows": rows, "columns": Divisor(columns), **activation_sizes(problem.epilogue)}
        reach = rows * max(depth, columns)
        constants = {
            "Y_LAST": True,
            "PLACED": False,
            "X_TRANSPOSED": problem.x_transposed,
            **activation_constants(problem.epilogue),
        }
        return teams.launch("dot_products", EPILOGUE + TOTAL + _DOT_PRODUCTS, dtype, reach, constants, sizes)

    plain, transposed = launch(rows, columns), launch(rows * columns, 1)
    finish = _plan_finish(device, problem, splits=1) if _result_type(problem) != dtype else None

    def fc(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        down, across = weights.weight.strides
        chosen = plain if across == item else transposed
        if not finish:
            chosen(x, weights.weight, down // item, across // item, None, None, weights.bias, residual, y)
            return
        chosen(x, weights.weight, down // item, across // item, y, None, None, None, None)
        if problem.epilogue != PLAIN or weights.bias is not None:
            finish(y, None, weights.bias, None, y, None)

    return fc


def _plan_cublas(device: CudaDevice, problem: FCProblem) -> Kernel:
    dtype, rows, depth, columns = problem.dtype, problem.rows, problem.depth, problem.columns
    wide, item = WIDE[dtype], dtype.itemsize
    # TF32 keeps 10 bits of each operand, so a term loses at most 2e-3. The tensor cores' sums lose another 5e-4.
    in_tf32 = problem.fast and dtype == FLOAT32 and device.has_tf32
    piece = gemm.TENSOR_CORE_TERMS if in_tf32 else _DEEPEST[dtype]
    split_depth, split_bytes = piece * _PIECES_IN_A_SPLIT, rows * columns * wide.itemsize
    splits = ceil_div(depth, split_depth)
    note_step("cublas in TF32" if in_tf32 else "cublas")
    finish = _plan_finish(device, problem, splits)
    y_holds_sums = _result_type(problem) == wide and splits == 1
    x_form, x_leading, x_step = (_TRANSPOSED, rows, rows * item) if problem.x_transposed else (_AS_STORED, depth, item)
    has_activation = problem.epilogue != PLAIN
    zero = _ZERO_AND_ONE[wide].ctypes.data
    one = zero + wide.itemsize
    data_type, sum_type = _DATA_TYPES[dtype], _DATA_TYPES[wide]
    compute_type = _COMPUTE_IN_TF32 if in_tf32 else _COMPUTE_TYPES[wide]

    def fc(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        weight = weights.weight
        down, across = weight.strides
        # cuBLAS is column-major, so it computes y.T = weight.T @ x.T. The stride of an axis of one means nothing.
        if columns == 1 and down == item:
            form, leading = _TRANSPOSED, depth
        elif depth == 1 and across == item:
            form, leading = _AS_STORED, columns
        elif across == item:
            form, leading = _AS_STORED, down // item
        else:
            form, leading = _TRANSPOSED, across // item
        # float16 is rounded once, after the bias. A residual in y must outlive the product.
        y_is_residual = residual is not None and residual.data.ptr == y.data.ptr
        sums = y if y_holds_sums and not y_is_residual else device.empty((splits, rows, columns), wide)
        with device.selected():
            handle = cupy.cuda.get_cublas_handle()
            for start in range(0, depth, piece):
                split, earlier = divmod(start, split_depth)
                cupy.cuda.cublas.gemmEx(
                    *(handle, form, x_form, columns, rows, min(piece, depth - start), one),
                    *(weight.data.ptr + start * down, data_type, leading),
                    *(x.data.ptr + start * x_step, data_type, x_leading),
                    *(one if earlier else zero, sums.data.ptr + split * split_bytes, sum_type, columns),
                    *(compute_type, _DEFAULT_ALGORITHM),
                )
        if has_activation or weights.bias is not None or residual is not None or sums is not y:
            finish(sums, None, weights.bias, residual, y, None)

    return fc


def _pointwise(problem: FCProblem, *, batch: int, inputs: int, outputs: int) -> ConvProblem:
    """A convolution of images that have one pixel."""
    return ConvProblem(
        dtype=problem.dtype,
        batch=batch,
        in_channels=inputs,
        out_channels=outputs,
        groups=1,
        axes=(Axis(),) * 3,
        x_channels_last=True,
        y_channels_last=True,
        epilogue=problem.epilogue,
        prepared=problem.prepared,
    )


def _plan_as_weight_gradient(device: CudaDevice, problem: FCProblem, *, otherwise: Kernel) -> Kernel:
    """For a transposed x and a long depth, which blocks then share. It needs a dense weight, and has no epilogue."""
    conv = _pointwise(problem, batch=problem.depth, inputs=problem.columns, outputs=problem.rows)
    product = weight_gradient.plan(device, WeightGradientProblem(conv=conv))

    def fc(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        if weights.bias is None and device.is_dense(weights.weight):
            product(weights.weight, x, y)
        else:
            otherwise(x, weights, residual, y)

    return fc


def _plan_as_convolution(device: CudaDevice, problem: FCProblem) -> Kernel:
    """For a prepared layer, whose weight is dense."""
    dtype, depth, columns = problem.dtype, problem.depth, problem.columns
    conv = gemm.plan(device, ConvShape(_pointwise(problem, batch=problem.rows, inputs=depth, outputs=columns)))
    loops = Loop(), Loop(), Loop(depth, columns, 1), Loop(columns, 1, depth)
    transposed = repacked("transposed", device, dtype, 1, *loops)

    def fc(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        conv(x, Weights(transposed.of_weight(weights), None, weights.bias, weights.packed), residual, y)

    return fc


def _plan_any(device: CudaDevice, problem: FCProblem) -> Kernel:
    dtype, rows, depth, columns = problem.dtype, problem.rows, problem.depth, problem.columns
    small = rows * depth * columns <= device.processors * _SMALL_PRODUCT
    long_sums = depth > _LONG_SUM and min(rows, columns) <= _FEW_LINES
    beyond_cublas = max(rows, depth, columns) > LARGEST_INT
    if small or long_sums or beyond_cublas:
        return _plan_dot_products(device, problem)
    is_plain_layer = problem.prepared and not (problem.x_transposed or problem.wide_result)
    shallow_or_thin = depth <= _SHALLOW[dtype] or (columns <= _FEW_LINES and dtype == FLOAT32)
    if is_plain_layer and shallow_or_thin and depth % widest_vector(dtype) == 0:
        return _plan_as_convolution(device, problem)
    return _plan_cublas(device, problem)


def plan(device: CudaDevice, problem: FCProblem) -> Kernel:
    kernel = _plan_any(device, problem)
    is_gradient = problem.x_transposed and problem.wide_result and problem.epilogue == PLAIN
    if is_gradient and problem.depth > min(_DEEPEST[problem.dtype] * _FEW_PIECES, _LONG_SUM):
        return _plan_as_weight_gradient(device, problem, otherwise=kernel)
    return kernel
