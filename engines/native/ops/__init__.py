"""The few fused operations that the decoder is made of, in plain PyTorch and in Triton."""
