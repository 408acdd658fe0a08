"""The CPU: NumPy arrays, and planners for Cython kernels that are compiled for each instruction set."""
