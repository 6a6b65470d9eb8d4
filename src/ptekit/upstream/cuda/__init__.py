"""ExecuTorch's CUDA back end, and AOTInductor behind it."""
