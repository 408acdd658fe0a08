# The direct gradient without the taps that fall in zero padding: each tap sums only the outputs for which it is live.
from common.integers cimport Range, ceil_div
from common.vector cimport out_of_line
from conv.box cimport reserve_row_list, rows_of
from conv.cost cimport Setting
from conv.gradient.direct cimport fill_direct_box
from conv.gradient.method cimport GradientChoice, GradientJob, GradientMethod, GradientPlan, Offers
from conv.gradient.patches cimport (CHUNK_ROWS, LARGEST_PATCH, SMALLEST_PATCH, Patch, PatchCosts, Patches, end_chunks,
                                    flush_taps, offer_patches, patch_product, prepare_patches, run_patches,
                                    share_patches, take_chunk)
from conv.live cimport MOST_LIVE_SHARE, live_outputs, live_share
from conv.plan cimport ConvBox, Plan, new_table
from conv.problem cimport AXES, BATCH, DEPTH, HEIGHT, WIDTH, tap_count
from conv.scheme cimport box_rows, tap_pixel
from product.engine cimport Outer, Run
from product.registers cimport PANEL, TILE_ROWS

cdef enum:
    LISTING_CYCLES = 3  # for each live output of a tap

cdef struct UnpaddedGradient:
    Patches patches
    Py_ssize_t x_at, dy_at  # the regions that list a tap's terms


cdef inline out_of_line offer_unpadded(const Setting* setting, Offers* offers) noexcept nogil:
    cdef double live = live_share(&setting.problem), listing
    cdef Py_ssize_t side = SMALLEST_PATCH
    cdef GradientChoice choice
    if live > MOST_LIVE_SHARE or setting.problem.channels < TILE_ROWS:  # a tile is channels of one tap
        return
    while side <= LARGEST_PATCH:
        fill_direct_box(setting, side, live, &choice)
        listing = tap_count(&setting.problem) * (LISTING_CYCLES * live * box_rows(&choice.scheme) + setting.price.point)
        offer_patches(setting, &choice, PatchCosts(
            box_cycles=listing, products=tap_count(&setting.problem), staged_share=live, needed_share=live,
            flush_cycles=0, flushed_boxes=1, scratch_elements=0), offers)
        side *= 2


cdef inline Py_ssize_t list_live_rows(const Plan* boxes, const ConvBox* box, Py_ssize_t tap, const Py_ssize_t* row_at,
                                      Py_ssize_t* x_at, Py_ssize_t* dy_at) noexcept nogil:
    cdef Range[AXES] live
    cdef Py_ssize_t a, n, z, y, start, row, count = 0
    for a in range(WIDTH, BATCH, -1):
        live[a] = live_outputs(&boxes.problem.windows[a], tap % boxes.problem.windows[a].kernel, box.first[a],
                               box.count[a])
        tap //= boxes.problem.windows[a].kernel
    for n in range(box.count[BATCH]):
        for z in range(live[DEPTH].start, live[DEPTH].stop):
            for y in range(live[HEIGHT].start, live[HEIGHT].stop):
                start = ((n * box.count[DEPTH] + z) * box.count[HEIGHT] + y) * box.count[WIDTH]
                for row in range(start + live[WIDTH].start, start + live[WIDTH].stop):
                    x_at[count], dy_at[count] = row_at[row], row * boxes.problem.outputs
                    count += 1
    return count


cdef inline out_of_line add_live_taps(const GradientJob* job, Patch* patch, const ConvBox* box,
                                      char* scratch) noexcept nogil:
    cdef const Plan* boxes = &job.plan.boxes
    cdef const UnpaddedGradient* own = <const UnpaddedGradient*>job.plan.own
    cdef Py_ssize_t* x_at = <Py_ssize_t*>(scratch + own.x_at)
    cdef Py_ssize_t* dy_at = <Py_ssize_t*>(scratch + own.dy_at)
    cdef Py_ssize_t tap, terms, chunk, chunks, channels = job.plan.choice.patch_channels
    cdef Run run
    cdef Outer p
    for tap in range(tap_count(&boxes.problem)):
        terms = list_live_rows(boxes, box, tap, rows_of(boxes, scratch), x_at, dy_at)
        run = Run(start=tap_pixel(&boxes.scheme, tap) * boxes.problem.channels, length=channels)
        p = patch_product(job, patch, scratch)
        p.runs, p.rows = &run, channels
        p.c += tap * channels * PANEL
        chunks = ceil_div(terms, CHUNK_ROWS)
        if not p.add:  # even a tap with no terms must clear its sums
            chunks = max(chunks, 1)
        for chunk in range(chunks):
            take_chunk(&p, x_at, dy_at, terms, chunk, chunks)
            boxes.engine.multiply_outer(&p)
            p.add = True
    end_chunks(job, patch, ceil_div(box.rows, CHUNK_ROWS), scratch)


cdef inline int prepare_unpadded_gradient(GradientPlan* plan, const Setting* setting, list tables) except -1:
    cdef UnpaddedGradient* own = <UnpaddedGradient*>new_table(tables, sizeof(UnpaddedGradient))
    prepare_patches(plan, &own.patches, add_live_taps, flush_taps)
    plan.boxes.staging.needs_zeros = False
    own.x_at = reserve_row_list(&plan.boxes)
    own.dy_at = reserve_row_list(&plan.boxes)
    return 0


cdef inline GradientMethod unpadded_gradient() noexcept nogil:
    return GradientMethod(name=b"unpadded", is_decisive=False, can_round=True, may_refuse=False, offer=offer_unpadded,
                          share_out=share_patches, prepare=prepare_unpadded_gradient, run=run_patches)
