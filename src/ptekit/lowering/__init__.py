"""From a graph to a program's bytes. `caller` and `bisection` run in the caller's process, the rest in a worker."""
