"""The CPU back end: vector kernels that Python generates and Numba compiles."""
