"""Fill orders side by side on this machine, within its memory."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import psutil

from ptekit.fleet.hosts import Host, Outcome, cores, source_key
from ptekit.fleet.orders import Order


def fill_here(
    orders: Sequence[Order], memory: Callable[[Order], int], jobs: int | None, verbose: bool
) -> Generator[tuple[Order, Outcome], None, None]:
    """An idle host keeps its last model, so the count of hosts allows for the largest in each."""
    room = max(psutil.virtual_memory().available // max(map(memory, orders)), 1)
    count, killed = min(jobs or min(cores(), room), len(orders)), []
    for order, outcome in _fill(orders, count, verbose):
        if outcome.was_killed and count > 1:
            killed.append(order)
        else:
            yield order, outcome
    yield from _fill(killed, 1, verbose)


def _fill(orders: Sequence[Order], count: int, verbose: bool) -> Generator[tuple[Order, Outcome], None, None]:
    hosts, waiting = [Host(max(cores() // count, 1)) for _ in range(count)], list(orders)
    holding: dict[Host, Hashable] = {}
    running: dict[Future[Outcome], tuple[Host, Order]] = {}

    def start(host: Host) -> None:
        """It stays with its model, and otherwise takes one that no other host has."""
        order = min(waiting, key=lambda x: (source_key(x) != holding.get(host), source_key(x) in holding.values()))
        waiting.remove(order)
        holding[host] = source_key(order)
        running[threads.submit(host.fill, order, verbose)] = host, order

    with ThreadPoolExecutor(count) as threads:
        try:
            for host in hosts[: len(waiting)]:
                start(host)
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    host, order = running.pop(future)
                    start(host) if waiting else host.stop()
                    yield order, future.result()
        finally:
            for host in hosts:
                host.stop()
