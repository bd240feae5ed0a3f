"""Triton kernels. What varies between steps is read from tables, so CUDA graphs can replay them."""
