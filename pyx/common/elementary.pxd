# Elementary functions of vectors, each to a few units in the last place of its own result. NaN stays NaN.
from common.vector cimport i_shifted, ivec, real, v_all, v_bits, v_fma, v_from_bits, v_max, v_min, vec

cdef extern from *:
    """
    /* Fits, highest power first. For |r| <= log(2) / 2, EXP_FIT is (exp(r) - 1) / r, and COTH_FIT is
       (r * coth(r / 2) - 2) / r**2 as a function of r**2. For |t| <= 1 / 3, ATANH_FIT is 2 * atanh(t) / t as a
       function of t**2. The ratio of the other two is described in normal_tail. */
    #if REAL_BITS == 32
    static const float EXP_FIT[] = {0.008363232883682618, 0.04187606351591703, 0.16666576666119928,
        0.4999936962002844, 1};
    static const float COTH_FIT[] = {-0.0027698530175212155, 0.16666654770393727};
    static const float ATANH_FIT[] = {0.34203619365940957, 0.39593185675422976, 0.6667584866935453, 1.9999996802662272};
    static const float TAIL_ABOVE[] = {1, 7.041980901536479, 21.383963634346603, 29.64897529823625};
    static const float TAIL_BELOW[] = {2.5069508846749042, 17.63889031609815, 56.31658435876173, 90.0798233850157,
        59.29797126349286};
    #define TAIL_END 13.27
    #if X86_BYTES >= 32 /* v_fma rounds only once, and this float is within 2e-9 of log(2) */
    #define LOG2_HIGH 0.6931471805599453
    #define LOG2_LOW 0
    #else
    #define LOG2_HIGH 0.693359375
    #define LOG2_LOW (-2.121944400546906e-4)
    #endif
    #define MANTISSA_BITS 23
    #define EXPONENT_BIAS 127
    #define EXP_UNDERFLOW (-88)
    #define EXP_OVERFLOW 89
    #else
    static const double EXP_FIT[] = {2.7620201591031547e-07, 2.7632791582662333e-06, 2.4801521057868204e-05,
        0.00019841190330031338, 0.0013888888917367081, 0.008333333367516108, 0.041666666666623824,
        0.16666666666615237, 0.5000000000000001, 1.0000000000000013};
    static const double COTH_FIT[] = {4.1437662804024295e-08, -1.6534060033836456e-06, 6.613756471622828e-05,
        -0.0027777777777564404, 0.1666666666666666};
    static const double ATANH_FIT[] = {0.17780763826113302, 0.09880789048764786, 0.13591305485579894,
        0.15363676248891633, 0.1818285980047391, 0.22222190861346283, 0.2857142911165716, 0.399999999952876,
        0.6666666666668257, 2};
    static const double TAIL_ABOVE[] = {1, 22.91350058003505, 256.063415614031, 1792.0807522856828, 8523.65021766243,
        28149.43719812012, 63228.39195214109, 89213.13828684983, 62092.52777889091};
    static const double TAIL_BELOW[] = {2.5066282745201613, 57.43562844453409, 644.3624243700918, 4549.515987332813,
        22002.462811055924, 74937.4379414101, 178596.1404936313, 285786.4892443101, 277511.615085754,
        124185.0555577815};
    #define TAIL_END 37.66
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
    const real* COTH_FIT
    const real* ATANH_FIT
    const real* TAIL_ABOVE
    const real* TAIL_BELOW
    int TERMS(const real* fit) noexcept nogil
    const real TAIL_END  # where exp(-v**2 / 2) has just become 0
    const real LOG2_HIGH, LOG2_LOW  # their sum is log(2), and the first is short enough to multiply exactly
    const int MANTISSA_BITS, EXPONENT_BIAS
    const real EXP_UNDERFLOW, EXP_OVERFLOW  # the exp of these is 0 and infinity
    const real LOG2_E "1.4426950408889634"
    const real SQRT_2 "1.4142135623730951"
    const real TANH_IS_ONE "20"  # from here on, to the last bit

cdef enum:
    TERMS_ROOM = 8  # more than COTH_FIT has

cdef struct Reduced:  # an exponential, as `power` times that of a small `rest`
    vec power, rest

cdef struct Ratio:  # an exponential, as power * above / below
    vec power, above, below


cdef inline vec clip(vec v, real low, real high) noexcept nogil:
    return v_min(v_all(high), v_max(v_all(low), v))


cdef inline vec polynomial(const real* fit, int terms, vec v) noexcept nogil:
    cdef vec total = v_all(fit[0])
    cdef int i
    for i in range(1, terms):
        total = v_fma(total, v, v_all(fit[i]))
    return total


cdef inline Reduced reduced(vec v, real rate) noexcept nogil:
    """exp(rate * v) is a power of two times exp(rate * rest). `rate` is a constant power of two, of either sign.

    It assumes that rate * v is from EXP_UNDERFLOW to EXP_OVERFLOW, where the power is 0 and infinity.
    """
    # Adding this rounds to a whole number, and leaves that number as a biased exponent in the lowest bits.
    cdef vec rounder = v_all(1.5 * (1LL << MANTISSA_BITS) + EXPONENT_BIAS)
    cdef vec rounded = v_fma(v, v_all(rate * LOG2_E), rounder), whole = rounded - rounder
    v = v_fma(whole, v_all(-LOG2_HIGH / rate), v)
    if LOG2_LOW != 0:
        v = v_fma(whole, v_all(-LOG2_LOW / rate), v)
    return Reduced(power=v_from_bits(i_shifted(v_bits(rounded), MANTISSA_BITS)), rest=v)


cdef inline vec v_exp_of_negative(vec v) noexcept nogil:
    """For v of at most 0. It is exactly 0 where the result would be subnormal."""
    cdef Reduced e = reduced(v_max(v_all(EXP_UNDERFLOW), v), 1)
    return v_fma(e.power * e.rest, polynomial(EXP_FIT, TERMS(EXP_FIT), e.rest), e.power)


cdef inline vec v_expm1_of_negative(vec v) noexcept nogil:
    """exp(v) - 1 for v of at most 0, which keeps its precision near 0."""
    cdef Reduced e = reduced(v_max(v_all(EXP_UNDERFLOW), v), 1)
    return v_fma(e.power * e.rest, polynomial(EXP_FIT, TERMS(EXP_FIT), e.rest), e.power - v_all(1))


cdef inline vec exp_middle(vec rest, real rate) noexcept nogil:
    """The m for which exp(abs(rate) * rest) is (m + rest) / (m - rest). That is rest * coth(abs(rate) * rest / 2)."""
    cdef real[TERMS_ROOM] fit
    cdef real size = max(rate, -rate), factor = size
    cdef int i, terms = TERMS(COTH_FIT)
    for i in range(terms - 1, -1, -1):
        fit[i] = COTH_FIT[i] * factor
        factor *= rate * rate
    fit[terms] = 2 / size
    return polynomial(fit, terms + 1, rest * rest)


cdef inline Ratio exp_ratio(vec v, real rate) noexcept nogil:
    """exp(rate * v), for a negative `rate` as in `reduced`. It saves steps where the caller divides anyway."""
    cdef Reduced e = reduced(v, rate)
    cdef vec middle = exp_middle(e.rest, rate)
    return Ratio(power=e.power, above=middle - e.rest, below=middle + e.rest)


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


cdef inline vec log1p_of_fraction(vec above, vec below) noexcept nogil:
    """log(1 + above / below), for a fraction from 0 to 1. It is 2 * atanh(t)."""
    cdef vec t = above / v_fma(v_all(2), below, above)
    return t * polynomial(ATANH_FIT, TERMS(ATANH_FIT), t * t)


cdef inline vec v_tanh(vec v) noexcept nogil:
    """(exp(2 * v) - 1) / (exp(2 * v) + 1), multiplied out so that it keeps its precision near 0."""
    cdef Reduced e = reduced(clip(v, -TANH_IS_ONE, TANH_IS_ONE), 2)
    cdef vec middle = exp_middle(e.rest, 2), less = e.power - v_all(1), more = e.power + v_all(1)
    return v_fma(less, middle, more * e.rest) / v_fma(more, middle, less * e.rest)


cdef inline vec normal_tail(vec v, real slope) noexcept nogil:
    """The chance that a standard normal variable exceeds a v from 0 to TAIL_END, less slope * v * exp(-v**2 / 2).

    The chance is that exponential times a function that is nearly TAIL_ABOVE over TAIL_BELOW.
    """
    cdef Ratio e = exp_ratio(v * v, -0.5)
    cdef vec above = polynomial(TAIL_ABOVE, TERMS(TAIL_ABOVE), v), below = polynomial(TAIL_BELOW, TERMS(TAIL_BELOW), v)
    if slope != 0:
        above = v_fma(v * v_all(-slope), below, above)
    return e.power * e.above * above / (e.below * below)
