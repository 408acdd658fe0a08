# The arithmetic of each pass over the elements of lines. A step may give a value to store, and terms of two totals.
from common.elementary cimport v_exp_of_negative
from common.vector cimport v_all, v_fma, vec

cdef enum Step:
    HIGHEST  # its total is a maximum; all others are sums
    EXP_SUM
    EXPONENTIATE
    MULTIPLY
    SUBTRACT
    MOMENTS
    NORMALISE
    SQUARES  # these two are MOMENTS and NORMALISE about zero, with which RMS norm is 1.15 times as fast
    SCALE
    # The rest read dy.
    DY_SUM
    DOT
    SOFTMAX_GRADIENT
    LOG_SOFTMAX_GRADIENT
    NORM_SUMS  # it also has terms of the parameters' gradients, which are summed for each place
    NORM_GRADIENT

cdef struct LineTerms:
    vec shift, gain, offset  # a norm standardises x to (x - shift) * gain + offset
    vec mean, slope, invstd  # of a gradient: what is constant in dy, and what goes with x - shift

cdef struct PlaceTerms:
    vec scale, bias

cdef struct Outcome:
    vec value, first, second
    PlaceTerms gradients


cdef inline bint reads_dy(Step step) noexcept nogil:
    return step >= DY_SUM


cdef inline int count_totals(Step step) noexcept nogil:
    if step in (MOMENTS, NORM_SUMS):
        return 2
    if step in (HIGHEST, EXP_SUM, EXPONENTIATE, SQUARES, DY_SUM, DOT):
        return 1
    return 0


cdef inline bint writes(Step step) noexcept nogil:
    return step == EXPONENTIATE or not count_totals(step)


cdef inline Outcome apply_step(Step step, vec x, vec dy, LineTerms line, PlaceTerms place) noexcept nogil:
    cdef vec deviation = x - line.shift, standard = v_fma(deviation, line.gain, line.offset)
    cdef Outcome result
    result.value = result.first = result.second = v_all(0)
    result.gradients = PlaceTerms(scale=dy * standard, bias=dy)
    if step == HIGHEST:
        result.first = x
    elif step == EXP_SUM or step == EXPONENTIATE:
        result.value = result.first = v_exp_of_negative(deviation)
    elif step == MULTIPLY:
        result.value = x * line.gain
    elif step == SUBTRACT:
        result.value = deviation - line.offset
    elif step == MOMENTS:
        result.first, result.second = deviation, deviation * deviation
    elif step == NORMALISE:
        result.value = v_fma(standard, place.scale, place.bias)
    elif step == SQUARES:
        result.first = x * x
    elif step == SCALE:
        result.value = x * line.gain * place.scale
    elif step == DY_SUM:
        result.first = dy
    elif step == DOT:
        result.first = dy * x
    elif step == SOFTMAX_GRADIENT:
        result.value = x * line.gain * (dy - line.mean)
    elif step == LOG_SOFTMAX_GRADIENT:
        result.value = dy - v_exp_of_negative(deviation) * line.gain
    elif step == NORM_SUMS:
        result.first, result.second = dy * place.scale, dy * standard * place.scale
    else:
        result.value = (dy * place.scale - line.mean - deviation * line.slope) * line.invstd
    return result
