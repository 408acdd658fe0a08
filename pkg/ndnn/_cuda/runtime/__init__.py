"""What every family of kernels builds on: memory, launches, teams of threads and common CUDA source."""
