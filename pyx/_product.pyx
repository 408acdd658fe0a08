"""The matrix product, and fc and convolution on it. ndnn/_cpu plans each call and lays out the scratch."""
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.math cimport INFINITY, floor, ilogb, ldexp, rint, sqrt
from libc.string cimport memcpy

from conv_scheme cimport AXES, BATCH, DEPTH, DEPTHWISE, DIRECT, HEIGHT, PLANAR, STAGED_DEPTHWISE, WIDTH, WINOGRAD
from conv_scheme cimport DOTS as DOT_PRODUCTS
from integers cimport ceil_div, round_up
from tasks cimport PyArray_STRIDE, PyArrayObject, TaskRunner, Worker, address, import_task_runner
from vector cimport *

cdef TaskRunner run_tasks = import_task_runner()

include "product/tile.pxi"
include "product/move.pxi"
include "product/dot.pxi"
include "product/fc.pxi"
include "product/pack.pxi"
include "product/hand_made.pxi"
include "product/box.pxi"
include "product/fetch.pxi"
include "product/winograd.pxi"
include "product/guard.pxi"
include "product/depthwise.pxi"
include "product/planar.pxi"
include "product/conv.pxi"

# What the planners need to know
lanes, panel, tile_rows, widest, sharing_taps = LANES, PANEL, TILE_ROWS, WIDEST, SHARING_TAPS
between_size, state_bytes, most_fetched = BETWEEN, sizeof(Box), MOST_FETCHED
winograd_points = {size: [point(size, pair) for pair in range(size // 2 - 1)] for size in (4, 6, 8)}
