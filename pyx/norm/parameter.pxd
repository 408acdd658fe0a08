# Arrays with a value for each channel, or for each channel of each sample. They may be of any float type.
# It assumes that they are dense and not empty.
from common.storage cimport NATIVE, Storage, load_doubles
from common.tasks cimport PyArrayObject, address
from common.vector cimport out_of_line

cdef extern from "numpy/ndarraytypes.h":
    int PyArray_TYPE(PyArrayObject* array)
    int PyArray_NDIM(PyArrayObject* array)
    Py_ssize_t PyArray_DIM(PyArrayObject* array, int axis)

cdef struct Parameter:
    const void* values  # or NULL
    Py_ssize_t size
    Storage storage

cdef struct Parameters:
    Parameter mean, var, scale, bias
    double epsilon, momentum


cdef inline Parameter as_parameter(object array) noexcept:
    cdef Parameter parameter = Parameter(values=address(array), size=1, storage=NATIVE)
    cdef int axis
    if parameter.values:
        parameter.storage = PyArray_TYPE(<PyArrayObject*>array)
        for axis in range(PyArray_NDIM(<PyArrayObject*>array)):
            parameter.size *= PyArray_DIM(<PyArrayObject*>array, axis)
    return parameter


cdef inline out_of_line read_parameter(Parameter parameter, double default, Py_ssize_t channel, Py_ssize_t count,
                                       double* to) noexcept nogil:
    """`channel` counts through all samples, so a parameter that they share starts again for each."""
    cdef Py_ssize_t i, length
    if not parameter.values:
        for i in range(count):
            to[i] = default
        return
    channel %= parameter.size
    while count:
        length = min(count, parameter.size - channel)
        load_doubles(parameter.values, channel, length, to, parameter.storage)
        to += length
        count -= length
        channel = 0
