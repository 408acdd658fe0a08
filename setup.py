"""Compile each Cython kernel module once for every instruction set and compute type."""

import copy
import ctypes
import itertools
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError
from setuptools.modified import newer_group

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
TARGET = os.environ.get("_PYTHON_HOST_PLATFORM") or platform.machine()  # the first is set when cross-compiling
ISA_FLAGS = {"baseline": []} | ({"avx2": AVX2, "avx512": AVX512} if TARGET.endswith("x86_64") else {})
WANTED_ISAS = os.environ.get("NDNN_BUILD_ISAS", "").strip() or " ".join(ISA_FLAGS)
# Of the instruction sets that this CPU has, narrowest first, those that each of these words stands for.
NATIVE_CHOICES = {"native": slice(None), "best": slice(-1, None)}
JOBS = min(os.cpu_count() or 1, 8)
FLAGS = ["-O3", "-g0", "-fno-wrapv", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=fast", "-fno-plt"]
FLAGS += ["-Wno-unused-function"]  # Cython writes conversions of nested structs in both directions
FLAGS += ["-Wno-attributes"]  # see FOR_SIZE
# These shortcuts would add much code to each module, and no kernel uses them.
FLAGS += [f"-DCYTHON_{name}=0" for name in ("FAST_THREAD_STATE", "USE_PYLONG_INTERNALS", "USE_UNICODE_INTERNALS")]
RELEASE_FLAGS = ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables"]
EXTRA_FLAGS = os.environ.get("NDNN_BUILD_FLAGS", "").split()
# Kernels are specialised by calling inline functions with constants, so inlining is not optional.
KERNEL_FLAGS = ["-DCYTHON_INLINE=inline __attribute__((always_inline))"]
# Arrays of vectors stay in registers only if their loops are unrolled, and not made calls to memset.
GCC_FLAGS = ["-fno-tree-loop-distribute-patterns", "--param=max-completely-peeled-insns=2000"]
GCC_FLAGS += ["--param=max-peel-branches=500"]
if TARGET.endswith("x86_64"):  # its cores reorder instructions themselves, and unscheduled code compresses 4% better
    GCC_FLAGS += ["-fno-schedule-insns2", "-falign-jumps=1"]
BUILT_ONCE = "threads", "arrays", "replay", "cpu"  # they need no wide vectors
DEVICE_NEUTRAL = ("replay",)
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "binding": False,
    "auto_pickle": False,
}
# Declarations in the C that Cython writes: of its own inline helpers, and of its conversions between dicts and structs.
HELPER = re.compile(r"^static CYTHON_INLINE (?=[^(=\n]*\b__Pyx_\w+\()", re.MULTILINE)
CONVERSION = re.compile(r"^static (?=[^(=\n]*\b(__pyx_convert_|__Pyx_carray_)\w+\()", re.MULTILINE)
# And of what runs once for each plan of a convolution.
PREPARING = re.compile(
    r"^static CYTHON_INLINE (?=(int|void) __pyx_f_4conv_\w+_(prepare|offer|propose)_\w+\()", re.MULTILINE
)
FOR_SIZE = 'static __attribute__((noinline, optimize("Os"), minsize)) '  # GCC and Clang each know one of the last two
ISA_PROBE = """
#define _GNU_SOURCE
#include "runtime/platform.h"
int count_isas(void) { return HAS_AVX2 ? 2 + HAS_AVX512 : 1; }
"""


def module(source: Path) -> Extension:
    package = "ndnn._core" if source.stem in DEVICE_NEUTRAL else "ndnn._cpu.compiled"
    return Extension(
        f"{package}.{source.stem}",
        [str(source)],
        include_dirs=["pyx", numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_22_API_VERSION"),
        ],
        extra_compile_args=FLAGS + EXTRA_FLAGS,
        extra_link_args=EXTRA_FLAGS.copy(),
        depends=["setup.py", *map(str, Path("pyx").rglob("*.h"))],
    )


def shrink(source: Path) -> None:
    """Keep the code that only makes and reads plans from being optimised as kernels are. That saves a tenth."""
    code = source.read_text()
    shrunk = HELPER.sub("static ", code)
    for pattern in (CONVERSION, PREPARING):
        shrunk = pattern.sub(FOR_SIZE, shrunk)
    if shrunk != code:
        source.write_text(shrunk)


def short_name(extension: Extension) -> str:
    return extension.name.rpartition(".")[2]


def variant(generic: Extension, isa: str, bits: int) -> Extension:
    stem = short_name(generic)
    extension = copy.deepcopy(generic)
    extension.name += f"_{isa}_f{bits}"
    extension.isa = isa
    extension.define_macros += [("REAL_BITS", str(bits)), (f"PyInit_{stem}", f"PyInit_{stem}_{isa}_f{bits}")]
    extension.extra_compile_args += KERNEL_FLAGS + ISA_FLAGS[isa]
    return extension


def exists(family: str, isa: str, bits: int) -> bool:
    """Only the wide vectors of x86 multiply int16 faster than float32."""
    return family != "int16_engine" or (isa != "baseline" and bits == 32)


def extensions() -> list[Extension]:
    if WANTED_ISAS == "none":
        return []
    isas = list(ISA_FLAGS) if WANTED_ISAS in NATIVE_CHOICES else WANTED_ISAS.split()
    if not ISA_FLAGS.keys() >= set(isas):
        sys.exit(f"NDNN_BUILD_ISAS is {WANTED_ISAS!r}; expected native, best, none or some of: {' '.join(ISA_FLAGS)}")
    modules = cythonize(
        [module(source) for source in sorted(Path("pyx").rglob("*.pyx"))],
        nthreads=JOBS,
        build_dir="build/cython",
        include_path=["pyx"],
        compiler_directives=DIRECTIVES,
    )
    for each in modules:
        shrink(Path(each.sources[0]))
    shared = [each for each in modules if short_name(each) in BUILT_ONCE]
    kernels = [each for each in modules if each not in shared]
    wanted = itertools.product(kernels, isas, (32, 64))
    return [*(variant(each, isa, bits) for each, isa, bits in wanted if exists(short_name(each), isa, bits)), *shared]


class BuildVariants(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or JOBS
        # Developers' builds keep the symbols and unwind tables that debuggers and sanitizers need.
        if not self.inplace and not any(flag.startswith("-g") for flag in EXTRA_FLAGS):
            for extension in self.extensions:
                extension.extra_compile_args += RELEASE_FLAGS
                extension.extra_link_args.append("-Wl,-x" if sys.platform == "darwin" else "-s")

    def build_extensions(self) -> None:
        if WANTED_ISAS in NATIVE_CHOICES:
            isas = self.native_isas()[NATIVE_CHOICES[WANTED_ISAS]]
            self.extensions = [each for each in self.extensions if short_name(each) in BUILT_ONCE or each.isa in isas]
        gcc_flags = GCC_FLAGS if self.builds("int probe;\n", GCC_FLAGS, []) else []
        for extension in self.extensions:
            if short_name(extension) == "threads":
                compile_flags, link_flags = self.openmp_flags()
                extension.extra_compile_args += compile_flags
                extension.extra_link_args += link_flags
            elif short_name(extension) == "arrays":  # its copy is a kernel
                extension.extra_compile_args += KERNEL_FLAGS + gcc_flags
            elif short_name(extension) not in BUILT_ONCE:
                extension.extra_compile_args += gcc_flags
        # With the longest sources first, the jobs end at about the same time.
        self.extensions.sort(key=lambda each: -os.path.getsize(each.sources[0]))
        self.stale = [each for each in self.extensions if self.is_stale(each)]
        self.started = itertools.count(1)
        super().build_extensions()

    def is_stale(self, extension: Extension) -> bool:
        built = self.get_ext_fullpath(extension.name)
        return self.force or newer_group(extension.sources + extension.depends, built, "newer")

    def build_extension(self, extension: Extension) -> None:
        if extension in self.stale:
            print(f"[{next(self.started)}/{len(self.stale)}] Compiling {short_name(extension)}\n", end="", flush=True)
        # Variants share a C file, so each needs its own folder of objects.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(builder, extension)

    def native_isas(self) -> list[str]:
        """The instruction sets that this CPU has, by the test that ndnn makes at import."""
        with self.library(ISA_PROBE, ["-Ipyx"], []) as path:
            return list(ISA_FLAGS)[: ctypes.CDLL(path).count_isas()]

    def openmp_flags(self) -> tuple[list[str], list[str]]:
        """The compiler's and the linker's flags for OpenMP, or none if it is unwanted or unavailable."""
        if os.environ.get("NDNN_BUILD_OPENMP") == "0":
            return [], []
        flags = (["-Xpreprocessor", "-fopenmp"], ["-lomp"]) if sys.platform == "darwin" else (["-fopenmp"],) * 2
        if self.builds("#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n", *flags):
            return flags
        self.warn("OpenMP was not found: ndnn will run on one thread")
        return [], []

    def builds(self, source: str, compile_flags: list[str], link_flags: list[str]) -> bool:
        try:
            with self.library(source, compile_flags, link_flags):
                return True
        except (CompileError, LinkError):
            return False

    @contextmanager
    def library(self, source: str, compile_flags: list[str], link_flags: list[str]) -> Iterator[str]:
        """The path of a temporary shared library that is built from C source."""
        with tempfile.TemporaryDirectory() as folder:
            probe, path = Path(folder, "probe.c"), os.path.join(folder, "probe.so")
            probe.write_text(source)
            objects = self.compiler.compile([str(probe)], output_dir=folder, extra_postargs=compile_flags)
            self.compiler.link_shared_object(objects, path, extra_postargs=link_flags)
            yield path


if __name__ == "__main__":  # Cython's worker processes may import this file
    if sys.platform == "darwin":  # a universal Python would give x86 flags to the Arm compiler
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    setup(ext_modules=extensions(), cmdclass={"build_ext": BuildVariants})
