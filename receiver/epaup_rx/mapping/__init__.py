"""A safetensors file as torch tensors, with no copy in host memory."""
