"""ExecuTorch's files, read and written with neither torch nor ExecuTorch: their own code takes seconds to import."""
