# The activations and their derivatives, each written once. NaN stays NaN, and an infinity gives the function's limit.
from libc.math cimport INFINITY

from common.elementary cimport (EXP_OVERFLOW, EXP_UNDERFLOW, TAIL_END, TANH_IS_ONE, Ratio, clip, exp_ratio,
                                log1p_of_fraction, normal_tail, v_exp_of_negative, v_expm1_of_negative, v_tanh)
from common.vector cimport real, v_abs, v_all, v_at_least, v_fma, v_greater, v_max, v_min, v_select, vec

cdef enum Kind:  # as in ndnn._core.epilogue.Activation
    IDENTITY
    RELU
    RELU6
    LEAKY_RELU
    SIGMOID
    TANH
    SILU
    GELU
    GELU_TANH
    HARDSIGMOID
    HARDSWISH
    ELU
    SOFTPLUS
    MISH
    QUICK_GELU

cdef extern from *:
    """
    #define WITH_KIND(kind, loop, ...) case kind: loop(__VA_ARGS__, kind); break;
    #define for_activation(kind, ...) switch ((int)(kind)) { \\
        WITH_KIND(0, __VA_ARGS__) WITH_KIND(1, __VA_ARGS__) WITH_KIND(2, __VA_ARGS__) WITH_KIND(3, __VA_ARGS__) \\
        WITH_KIND(4, __VA_ARGS__) WITH_KIND(5, __VA_ARGS__) WITH_KIND(6, __VA_ARGS__) WITH_KIND(7, __VA_ARGS__) \\
        WITH_KIND(8, __VA_ARGS__) WITH_KIND(9, __VA_ARGS__) WITH_KIND(10, __VA_ARGS__) WITH_KIND(11, __VA_ARGS__) \\
        WITH_KIND(12, __VA_ARGS__) WITH_KIND(13, __VA_ARGS__) WITH_KIND(14, __VA_ARGS__) }
    """
    void for_activation(Kind kind, ...) noexcept nogil  # calls a loop with its arguments, and the kind as a constant
    const real GELU_GAIN "1.5957691216057308"  # 2 * sqrt(2 / pi)
    const real NORMAL_PEAK "0.3989422804014327"  # 1 / sqrt(2 * pi)
    const real GELU_CUBIC "0.044715"
    const real QUICK_GAIN "1.702"
    const real GELU_IS_FLAT "40"  # beyond this on either side, the tanh form is ReLU to the last bit

cdef struct Activation:
    Kind kind
    real slope  # of LEAKY_RELU, or ELU's alpha


cdef inline bint is_floor(Activation activation) noexcept nogil:
    """Whether it is `max(v, floor)`. That costs less than a pass of its own, so kernels apply it as they store."""
    return activation.kind == IDENTITY or activation.kind == RELU


cdef inline bint has_exponential(Kind kind) noexcept nogil:
    return kind >= SIGMOID and kind != HARDSIGMOID and kind != HARDSWISH


cdef inline real floor_of(Activation activation) noexcept nogil:
    return 0 if activation.kind == RELU else -INFINITY


cdef inline vec floored(vec v, real floor) noexcept nogil:
    return v_max(v_all(floor), v)


cdef inline vec logistic(vec v) noexcept nogil:
    """1 / (1 + exp(-v)), for v of at least -EXP_OVERFLOW."""
    cdef Ratio e = exp_ratio(v_min(v_all(-EXP_UNDERFLOW), v), -1)
    return e.below / v_fma(e.power, e.above, e.below)


cdef inline vec gelu_logit(vec v) noexcept nogil:
    """(1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative u."""
    # The far tail magnifies each rounding here some 70 times. Of the ways to write it, this one rounds least.
    return v * v_fma(v, v, v_all(1 / GELU_CUBIC)) / v_all(1 / (GELU_GAIN * GELU_CUBIC))


cdef inline vec hardsigmoid(vec v) noexcept nogil:
    return clip(v + v_all(3), 0, 6) * v_all(1.0 / 6)


cdef inline Ratio odds_against(vec logit) noexcept nogil:
    """Those of the less likely side, exp(-abs(logit)), with the power taken into `above`."""
    cdef Ratio e = exp_ratio(v_min(v_all(-EXP_UNDERFLOW), v_abs(logit)), -1)
    return Ratio(power=v_all(1), above=e.power * e.above, below=e.below)


cdef inline vec softplus(vec v) noexcept nogil:
    cdef Ratio e = odds_against(v)
    return floored(v, 0) + log1p_of_fraction(e.above, e.below)


cdef inline Ratio mish_odds(vec v) noexcept nogil:
    """exp(v), with the power taken into `above`, for v of at least EXP_UNDERFLOW. It stops where mish's gate is 1."""
    cdef Ratio e = exp_ratio(-v_min(v_all(TANH_IS_ONE), v), -1)
    return Ratio(power=v_all(1), above=e.power * e.above, below=e.below)


cdef inline Ratio mish_gate(Ratio e) noexcept nogil:
    """tanh(softplus(v)) is n / (n + 2), where n is e * (e + 2) and e is exp(v)."""
    cdef vec twice_below = e.below + e.below
    cdef vec n = e.above * (e.above + twice_below)
    return Ratio(power=v_all(1), above=n, below=v_fma(twice_below, e.below, n))


cdef inline vec mish(vec v) noexcept nogil:
    v = floored(v, EXP_UNDERFLOW)
    cdef Ratio gate = mish_gate(mish_odds(v))
    return v * (gate.above / gate.below)


cdef inline vec activated(vec v, real slope, Kind kind) noexcept nogil:
    """Where a factor tends to 0, the other is kept finite."""
    cdef vec size
    if kind == RELU:
        return floored(v, 0)
    if kind == RELU6:
        return clip(v, 0, 6)
    if kind == LEAKY_RELU:
        return v_select(v_greater(v, v_all(0)), v, v * v_all(slope))
    if kind == SIGMOID:
        return logistic(floored(v, -EXP_OVERFLOW))
    if kind == TANH:
        return v_tanh(v)
    if kind == SILU:
        v = floored(v, -EXP_OVERFLOW)
        return v * logistic(v)
    if kind == GELU:
        size = v_min(v_all(TAIL_END), v_abs(v))
        return floored(v, 0) - size * normal_tail(size, 0)
    if kind == GELU_TANH:
        v = floored(v, -GELU_IS_FLAT)
        return v * logistic(floored(gelu_logit(v), -EXP_OVERFLOW))
    if kind == HARDSIGMOID:
        return hardsigmoid(v)
    if kind == HARDSWISH:
        return floored(v, -3) * hardsigmoid(v)
    if kind == ELU:
        return v_fma(v_all(slope), v_expm1_of_negative(v_min(v_all(0), v)), floored(v, 0))
    if kind == SOFTPLUS:
        return softplus(v)
    if kind == MISH:
        return mish(v)
    if kind == QUICK_GELU:
        v = floored(v, -EXP_OVERFLOW / QUICK_GAIN)
        return v * logistic(v * v_all(QUICK_GAIN))
    return v


cdef inline vec logistic_slope(vec v) noexcept nogil:
    cdef Ratio e = odds_against(v)
    cdef vec total = e.above + e.below
    return e.above * e.below / (total * total)


cdef inline vec gated_slope(vec logit, vec gain) noexcept nogil:
    """The derivative of `v * sigmoid(logit)`, where `gain` is `v` times the logit's derivative."""
    cdef Ratio e = odds_against(logit)
    cdef vec total = e.above + e.below, share = v_select(v_greater(logit, v_all(0)), e.below, e.above)
    return v_fma(gain * e.above, e.below, share * total) / (total * total)


cdef inline vec mish_slope(vec v) noexcept nogil:
    """The gate, plus `v` times the gate's derivative. That is 4 * e * (e + 1) / (n + 2)**2, as in `mish_gate`."""
    v = clip(v, EXP_UNDERFLOW, TANH_IS_ONE)
    cdef Ratio e = mish_odds(v), gate = mish_gate(e)
    cdef vec rise = v_all(4) * e.below * e.below * e.above * (e.above + e.below)
    return v_fma(v, rise, gate.above * gate.below) / (gate.below * gate.below)


cdef inline vec unless_outside(vec dy, vec v, real low, real high) noexcept nogil:
    return v_select(v_at_least(v_all(low), v) | v_at_least(v, v_all(high)), v_all(0), dy)


cdef inline vec through_activation(vec dy, vec v, real slope, bint from_result, Kind kind) noexcept nogil:
    """`dy` times the derivative at `v`, or where the result is `v`. Corners and NaN are treated as in PyTorch."""
    cdef vec left
    if kind == RELU:
        return v_select(v_at_least(v_all(0), v), v_all(0), dy)
    if kind == RELU6:
        return unless_outside(dy, v, 0, 6)
    if kind == LEAKY_RELU:
        return v_select(v_greater(v, v_all(0)), dy, dy * v_all(slope))
    if kind == SIGMOID:
        return dy * (v * (v_all(1) - v) if from_result else logistic_slope(v))
    if kind == TANH:
        return dy * ((v_all(1) - v) * (v_all(1) + v) if from_result else v_all(4) * logistic_slope(v + v))
    if kind == SILU:
        return dy * gated_slope(v, clip(v, -EXP_OVERFLOW, EXP_OVERFLOW))
    if kind == GELU:
        left = normal_tail(v_min(v_all(TAIL_END), v_abs(v)), NORMAL_PEAK)  # the derivative at -abs(v)
        return dy * v_select(v_greater(v, v_all(0)), v_all(1) - left, left)
    if kind == GELU_TANH:
        v = clip(v, -GELU_IS_FLAT, GELU_IS_FLAT)
        return dy * gated_slope(gelu_logit(v), v * v_fma(v * v, v_all(3 * GELU_GAIN * GELU_CUBIC), v_all(GELU_GAIN)))
    if kind == HARDSIGMOID:
        return unless_outside(dy * v_all(1.0 / 6), v, 0 if from_result else -3, 1 if from_result else 3)
    if kind == HARDSWISH:
        return v_select(v_at_least(v, v_all(3)), dy,
                        unless_outside(dy * v_fma(v, v_all(1.0 / 3), v_all(0.5)), v, -3, 3))
    if kind == ELU:
        left = v + v_all(slope) if from_result else v_all(slope) * v_exp_of_negative(v_min(v_all(0), v))
        return v_select(v_greater(v, v_all(0)), dy, dy * left)
    if kind == SOFTPLUS:
        return dy * (-v_expm1_of_negative(-v) if from_result else logistic(floored(v, -EXP_OVERFLOW)))
    if kind == MISH:
        return dy * mish_slope(v)
    if kind == QUICK_GELU:
        v = v * v_all(QUICK_GAIN)
        return dy * gated_slope(v, clip(v, -EXP_OVERFLOW, EXP_OVERFLOW))
    return dy
