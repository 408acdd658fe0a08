# What a method of convolution provides. Each is a file or a folder in methods/, and a line in methods/all.pxd.
from common.tasks cimport TaskRunner
from conv.cost cimport Cost, Setting, Sizes
from conv.plan cimport ConvBox, ConvJob, Plan
from conv.problem cimport Problem
from conv.scheme cimport Scheme

cdef enum:
    MOST_UNCHUNKED_TERMS = 512  # that a method may sum in one register

cdef struct Proposal:
    Scheme scheme  # with the smallest box
    double least_cycles  # of the multiplications alone, so that the search can pass over a hopeless proposal
    double packed_size  # over that of the weight; or 0 if there is too little to count against a layer's memory

cdef struct Method:
    const char* name
    const char* form  # methods that pack the weights alike have the same
    int variants  # such as Winograd's numbers of points
    bint has_panels  # whether a task is whole panels of output channels. Then fewer of those change no sum.
    bint can_round  # whether it works with an engine that rounds
    bint takes_any_filter  # even one whose smallest box is past the limit of scratch

    # Tells whether a variant fits the problem, and if so writes its proposal.
    bint (*propose)(const Setting* setting, int variant, Proposal* proposal) noexcept nogil
    Cost (*cost)(const Sizes* box) noexcept nogil
    # Reserves scratch, makes tables, and sets `own` and `packed_bytes`.
    int (*prepare)(Plan* plan, const Setting* setting, list tables) except -1
    # A quick look at the weight, before room is made to pack it. NULL if the method takes any weights.
    bint (*refuses)(const Problem* problem, const void* weight) noexcept nogil
    # Writes `job.packed` from the weight and the scale, and tells whether it takes them. NULL if there is no need.
    bint (*pack)(const ConvJob* job, const Setting* setting, TaskRunner run_tasks) except -1

    # What all tasks of a box share, such as staging. A thread does it once for those that it takes in a row.
    void (*enter_box)(const ConvJob* job, ConvBox* box, char* scratch) noexcept nogil
    # A task: writes so many of the box's output channels to y.
    void (*compute)(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                    char* scratch) noexcept nogil
