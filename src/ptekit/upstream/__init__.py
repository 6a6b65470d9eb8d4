"""The only code that touches private names of torch and ExecuTorch, or works around their faults."""
