"""What kind of CPU this is. It is compiled for the baseline, so any can ask."""

cdef extern from "runtime/platform.h" nogil:
    bint HAS_AVX2, HAS_AVX512, IS_INTEL

is_intel = IS_INTEL
supported_isas = ["baseline"]
if HAS_AVX2:
    supported_isas += ["avx2", "avx512"] if HAS_AVX512 else ["avx2"]
