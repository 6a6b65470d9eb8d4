"""Why a partitioner left an operator on the CPU. Partitioners say so only in their logs."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from executorch.exir.backend.utils import WhyNoPartition
from torch import fx

from ptekit.nodes import operator_name

Reader = Callable[[logging.LogRecord], tuple[str, str] | None]
Refusal = Callable[[fx.Node], str | None]


def xnnpack_refusals() -> AbstractContextManager[Refusal]:
    def read(record: logging.LogRecord) -> tuple[str, str] | None:
        why = record.msg
        if not isinstance(why, WhyNoPartition):
            return None
        return operator_name(why.node), _PLAIN_WORDS.get(why.reason, why.reason)

    return _listening("executorch.backends.xnnpack.partition.config", read)


def qnn_refusals() -> AbstractContextManager[Refusal]:
    def read(record: logging.LogRecord) -> tuple[str, str] | None:
        verdict = re.match(
            r"\[\w+\] (\w+)\.(\w+)\S* \| (?!True|Forced|No node|Skipped, this)(?:Skipped. )?(.+)", record.getMessage()
        )
        return verdict and (f"{verdict[1]}::{verdict[2]}", _PLAIN_WORDS.get(verdict[3], verdict[3]))

    return _listening("executorch.backends.qualcomm.partition.qnn_partitioner", read)


_PLAIN_WORDS = {
    "invalid dtype": "takes an integer, boolean or size that the delegate cannot",
    "False": "QNN rejected these shapes, types or arguments",
}


@contextmanager
def _listening(name: str, read: Reader) -> Iterator[Refusal]:
    refusals: dict[str, str] = {}

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if refusal := read(record):
                refusals.setdefault(*refusal)

    logger, listener = logging.getLogger(name), Listener()
    level = logger.level
    logger.addHandler(listener)
    logger.setLevel(logging.DEBUG)
    try:
        yield lambda node: refusals.get(operator_name(node))
    finally:
        logger.removeHandler(listener)
        logger.setLevel(level)
