"""Find the operations that a vendor's compiler cannot take, by compiling with some of them on the CPU."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping
from functools import cache

# With many faults, each compile is too slow to go on telling them from their healthy relatives.
MOST_FOUND_SINGLY = 6


def find_faults(kinds: Mapping[int, Hashable], compiles: Callable[[frozenset[int]], bool]) -> frozenset[int]:
    """Give operations that must stay on the CPU, or none if that does not help.

    `kinds` has each candidate, in the order of the graph, with its operator. `compiles` tries a set on the CPU.
    """
    compiles = cache(compiles)
    found: frozenset[int] = frozenset()
    suspects = list(kinds)
    if not compiles(frozenset(suspects)):
        return found
    # Throughout, the graph compiles with `found` and all the suspects on the CPU.
    while suspects and not compiles(found):
        position = _first_fault(suspects, found, compiles)
        fault, suspects = suspects[position], suspects[position + 1 :]
        found |= {fault}
        # Faults come in families, and a family is a much shorter list to search.
        family = {kinds[operation] for operation in found}
        relatives = [suspect for suspect in suspects if kinds[suspect] in family]
        if not compiles(found) and compiles(found.union(relatives)):
            suspects = relatives
            if len(found) >= MOST_FOUND_SINGLY:
                return found.union(relatives)
    # A trial's own cut through the graph may have been what failed.
    for operation in sorted(found):
        if compiles(found - {operation}):
            found -= {operation}
    return found


def _first_fault(suspects: list[int], found: frozenset[int], compiles: Callable[[frozenset[int]], bool]) -> int:
    """Delegate more and more of the suspects, from the front, and give the position of the one that breaks it."""
    return bisect_left(range(len(suspects) - 1), True, key=lambda i: not compiles(found.union(suspects[i + 1 :])))
