# The methods of the weight's gradient, in the order that they are asked.
from conv.gradient.direct cimport direct_gradient
from conv.gradient.im2col cimport im2col_gradient
from conv.gradient.method cimport GradientMethod
from conv.gradient.planar cimport planar_gradient
from conv.gradient.sliding cimport depthwise_gradient, sliding_planar_gradient
from conv.gradient.unpadded cimport unpadded_gradient
from conv.gradient.winograd cimport winograd_gradient

cdef enum:
    GRADIENT_METHOD_COUNT = 7


cdef inline void list_gradient_methods(GradientMethod* methods) noexcept nogil:
    methods[0] = depthwise_gradient()
    methods[1] = sliding_planar_gradient()
    methods[2] = direct_gradient()
    methods[3] = winograd_gradient()
    methods[4] = unpadded_gradient()
    methods[5] = planar_gradient()
    methods[6] = im2col_gradient()
