"""Run a .pte on this host, in the worker."""
