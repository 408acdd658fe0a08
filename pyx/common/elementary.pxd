# Elementary functions of vectors, each to a few units in the last place of its own result. NaN stays NaN.
from common.vector cimport i_shifted, ivec, real, v_all, v_bits, v_fma, v_from_bits, v_max, v_min, vec

cdef extern from *:
    """
    /* Chebyshev fits, highest power first: (exp(r) - 1) / r for |r| <= log(2) / 2, and the function in normal_tail. */
    #if REAL_BITS == 32
    static const float EXP_FIT[] = {0.008363232883682618, 0.04187606351591703, 0.16666576666119928,
        0.4999936962002844, 1};
    static const float TAIL_FIT[] = {-0.0267133236860343, -0.06009824000371819, 0.057261869488624814,
        0.24220575677110348, 0.3731676610529025, 0.3871183291552344, 0.3039468205262582, 0.18882136171716618};
    #define TAIL_SCALE 4
    #define LOG2_HIGH 0.693359375
    #define LOG2_LOW (-2.121944400546906e-4)
    #define MANTISSA_BITS 23
    #define EXPONENT_BIAS 127
    #define EXP_UNDERFLOW (-88)
    #define EXP_OVERFLOW 89
    #else
    static const double EXP_FIT[] = {2.7620201591031547e-07, 2.7632791582662333e-06, 2.4801521057868204e-05,
        0.00019841190330031338, 0.0013888888917367081, 0.008333333367516108, 0.041666666666623824,
        0.16666666666615237, 0.5000000000000001, 1.0000000000000013};
    static const double TAIL_FIT[] = {0.001964913879009406, -0.001256155150848887, -0.004667410568456098,
        0.00339822175378038, 0.007605077102070943, -0.005751711251191284, -0.012929890594568382, 0.007243968386885972,
        0.025493433158625792, -0.0007254592492002107, -0.05220943888811602, -0.04974453984987724, 0.06006916347773056,
        0.24086276455145952, 0.39602701010607, 0.4500298665727606, 0.3968466818267346, 0.28455900455673955,
        0.1696067842156013};
    #define TAIL_SCALE 4.5
    #define LOG2_HIGH 0.6931471803691238
    #define LOG2_LOW 1.9082149292705877e-10
    #define MANTISSA_BITS 52
    #define EXPONENT_BIAS 1023
    #define EXP_UNDERFLOW (-709)
    #define EXP_OVERFLOW 710
    #endif
    #define TERMS(fit) (int)(sizeof fit / sizeof *fit)
    """
    const real* EXP_FIT
    const real* TAIL_FIT
    int TERMS(const real* fit) noexcept nogil
    const real TAIL_SCALE
    const real LOG2_HIGH, LOG2_LOW  # their sum is log(2), and the first is short enough to multiply exactly
    const int MANTISSA_BITS, EXPONENT_BIAS
    const real EXP_UNDERFLOW, EXP_OVERFLOW  # the exp of these is 0 and infinity
    const real LOG2_E "1.4426950408889634"
    const real SQRT_2 "1.4142135623730951"
    const real TANH_IS_ONE "20"  # from here on, to the last bit

cdef struct Exponential:  # power * (1 + rest)
    vec power, rest


cdef inline vec clip(vec v, real low, real high) noexcept nogil:
    return v_min(v_all(high), v_max(v_all(low), v))


cdef inline vec polynomial(const real* fit, int terms, vec v) noexcept nogil:
    cdef vec total = v_all(fit[0])
    cdef int i
    for i in range(1, terms):
        total = v_fma(total, v, v_all(fit[i]))
    return total


cdef inline Exponential split_exp(vec v) noexcept nogil:
    """exp(v) as a power of two and the rest, for v from EXP_UNDERFLOW to EXP_OVERFLOW."""
    # Adding this rounds to a whole number, and leaves that number as a biased exponent in the lowest bits.
    cdef vec rounder = v_all(1.5 * (1LL << MANTISSA_BITS) + EXPONENT_BIAS)
    cdef vec rounded = v_fma(v, v_all(LOG2_E), rounder), whole = rounded - rounder
    cdef vec r = v_fma(whole, v_all(-LOG2_LOW), v_fma(whole, v_all(-LOG2_HIGH), v))
    cdef Exponential result
    result.power = v_from_bits(i_shifted(v_bits(rounded), MANTISSA_BITS))
    result.rest = r * polynomial(EXP_FIT, TERMS(EXP_FIT), r)
    return result


cdef inline vec v_exp(vec v) noexcept nogil:
    """Exactly 0 where the result would be subnormal, and infinite from a little before it would overflow."""
    cdef Exponential e = split_exp(clip(v, EXP_UNDERFLOW, EXP_OVERFLOW))
    return e.power * (v_all(1) + e.rest)


cdef inline vec v_exp_of_negative(vec v) noexcept nogil:
    """As `v_exp` and quicker, for v of at most 0."""
    cdef Exponential e = split_exp(v_max(v_all(EXP_UNDERFLOW), v))
    return v_fma(e.power, e.rest, e.power)


cdef inline vec v_log(vec v) noexcept nogil:
    """For v from 1 to half the largest number. It is a power of two times (1 + t) / (1 - t), with t small."""
    cdef vec rounder = v_all(1LL << MANTISSA_BITS)  # its lowest bits count whole numbers
    cdef ivec exponent = v_bits(v * v_all(SQRT_2)) >> MANTISSA_BITS
    cdef vec power = v_from_bits(i_shifted(exponent, MANTISSA_BITS)), t = (v - power) / (v + power), series = v_all(0)
    cdef vec whole = v_from_bits(exponent | v_bits(rounder)) - (rounder + v_all(EXPONENT_BIAS))
    cdef int i
    for i in range(MANTISSA_BITS // 5, -1, -1):  # t * t is under 2**-5
        series = v_fma(series, t * t, v_all(2.0 / (2 * i + 1)))
    return v_fma(whole, v_all(LOG2_HIGH), v_fma(whole, v_all(LOG2_LOW), t * series))


cdef inline vec v_tanh(vec v) noexcept nogil:
    v = clip(v, -TANH_IS_ONE, TANH_IS_ONE)
    cdef Exponential e = split_exp(v + v)
    cdef vec less_one = v_fma(e.power, e.rest, e.power - v_all(1))  # keeps its precision near 0
    return less_one / (less_one + v_all(2))


cdef inline vec normal_tail(vec v) noexcept nogil:
    """The chance that a standard normal variable exceeds a finite v of at least 0.

    That is exp(-v**2 / 2) * t times a function that is nearly a polynomial in t = TAIL_SCALE / (TAIL_SCALE + v).
    """
    cdef vec t = v_all(TAIL_SCALE) / (v_all(TAIL_SCALE) + v)
    return v_exp_of_negative(v_all(-0.5) * v * v) * t * polynomial(TAIL_FIT, TERMS(TAIL_FIT), t - v_all(0.5))
