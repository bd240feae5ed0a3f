"""The embedded engine: PyTorch on the CPU; Triton kernels and CUDA graphs on a GPU."""
