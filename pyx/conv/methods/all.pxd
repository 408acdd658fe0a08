# The methods of convolution. The search prices all that fit a problem, and of two that draw it takes the earlier.
from conv.method cimport Method
from conv.methods.depthwise cimport depthwise_method
from conv.methods.direct cimport direct_method
from conv.methods.dots cimport dots_method
from conv.methods.long_sliding cimport long_sliding_method
from conv.methods.planar cimport planar_method
from conv.methods.sliding_planar cimport sliding_planar_method
from conv.methods.staged_depthwise cimport staged_depthwise_method
from conv.methods.unpadded cimport unpadded_method
from conv.methods.winograd.method cimport winograd_method

cdef enum:
    METHOD_COUNT = 9


cdef inline void list_methods(Method* methods) noexcept nogil:
    methods[0] = direct_method()
    methods[1] = dots_method()
    methods[2] = planar_method()
    methods[3] = sliding_planar_method()
    methods[4] = winograd_method()
    methods[5] = depthwise_method()
    methods[6] = staged_depthwise_method()
    methods[7] = unpadded_method()
    methods[8] = long_sliding_method()
