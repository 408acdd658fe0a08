"""Compile each Cython kernel module once for every instruction set and compute type."""

import copy
import os
import platform
import sys
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
TARGET = os.environ.get("_PYTHON_HOST_PLATFORM") or platform.machine()  # the first is set when cross-compiling
ISA_FLAGS = {"baseline": []} | ({"avx2": AVX2, "avx512": AVX512} if TARGET.endswith("x86_64") else {})
FLAGS = ["-O3", "-g0", "-fno-wrapv", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=fast"]
FLAGS += ["-Wno-unused-function"]  # Cython writes conversions of nested structs in both directions
EXTRA_FLAGS = os.environ.get("NDNN_BUILD_FLAGS", "").split()
# Kernels are specialised by calling inline functions with constants, so inlining is not optional.
KERNEL_FLAGS = ["-DCYTHON_INLINE=inline __attribute__((always_inline))"]
# Arrays of vectors stay in registers only if their loops are unrolled, and not made calls to memset.
GCC_FLAGS = ["-fno-tree-loop-distribute-patterns", "--param=max-completely-peeled-insns=2000"]
BUILT_ONCE = "threads", "arrays", "cpu", "conv_search"  # they have no vectors; the first alone needs OpenMP
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "binding": False,
    "auto_pickle": False,
}


def translate(source: Path) -> Extension:
    extension = Extension(
        f"ndnn._cpu.compiled.{source.stem}",
        [str(source)],
        include_dirs=["pyx", numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_22_API_VERSION"),
        ],
        extra_compile_args=FLAGS + EXTRA_FLAGS,
        extra_link_args=EXTRA_FLAGS.copy(),
        depends=[str(header) for header in Path("pyx").rglob("*.h")],
    )
    return cythonize(extension, build_dir="build/cython", include_path=["pyx"], compiler_directives=DIRECTIVES)[0]


def variant(generic: Extension, isa: str, bits: int) -> Extension:
    stem = generic.name.rpartition(".")[2]
    extension = copy.deepcopy(generic)
    extension.name += f"_{isa}_f{bits}"
    extension.define_macros += [("REAL_BITS", str(bits)), (f"PyInit_{stem}", f"PyInit_{stem}_{isa}_f{bits}")]
    extension.extra_compile_args += KERNEL_FLAGS + ISA_FLAGS[isa]
    return extension


def extensions() -> list[Extension]:
    isas = os.environ.get("NDNN_BUILD_ISAS", "").split() or ISA_FLAGS
    if not ISA_FLAGS.keys() >= set(isas):
        sys.exit(f"NDNN_BUILD_ISAS is {' '.join(isas)!r}; expected some of: {' '.join(ISA_FLAGS)}")
    modules = {source.stem: translate(source) for source in sorted(Path("pyx").rglob("*.pyx"))}
    shared = [modules.pop(name) for name in BUILT_ONCE]
    return [*shared, *(variant(module, isa, bits) for module in modules.values() for isa in isas for bits in (32, 64))]


class BuildVariants(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)
        if not self.inplace and "-g" not in EXTRA_FLAGS:  # developers' builds keep their symbols
            for extension in self.extensions:
                extension.extra_link_args.append("-Wl,-x" if sys.platform == "darwin" else "-s")

    def build_extensions(self) -> None:
        runtime = self.extensions[0]
        compile_flags, link_flags = self.openmp_flags()
        runtime.extra_compile_args += compile_flags
        runtime.extra_link_args += link_flags
        if self.builds("int probe;\n", GCC_FLAGS, []):
            for extension in self.extensions[len(BUILT_ONCE) :]:
                extension.extra_compile_args += GCC_FLAGS
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # Variants share a C file, so each needs its own folder of objects.
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(builder, extension)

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
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text(source)
            try:
                objects = self.compiler.compile([str(probe)], output_dir=folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(objects, str(Path(folder, "probe.so")), extra_postargs=link_flags)
            except (CompileError, LinkError):
                return False
        return True


if sys.platform == "darwin":  # a universal Python would give x86 flags to the Arm compiler
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
setup(ext_modules=extensions(), cmdclass={"build_ext": BuildVariants})
