"""Messages on a socket. Arrays and programs go as they lie in memory, beside the pickle and not copied into it."""

from __future__ import annotations

import pickle
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from io import BufferedReader
from typing import Any


@dataclass(frozen=True)
class Message:
    """Reading one cannot fail on its content, so a value that does not unpickle leaves the channel in step."""

    pickled: bytes
    buffers: Sequence[Any]

    @classmethod
    def of(cls, value: Any) -> Message:
        buffers: list[pickle.PickleBuffer] = []
        return cls(pickle.dumps(value, 5, buffer_callback=buffers.append), [x.raw() for x in buffers])

    def value(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)

    def send(self, channel: socket.socket, *, wants_reply: bool = False) -> None:
        channel.sendall(pickle.dumps((self.pickled, [(len(x), x.readonly) for x in self.buffers], wants_reply)))
        for buffer in self.buffers:
            channel.sendall(buffer)


def receive(stream: BufferedReader) -> tuple[Message, bool]:
    """Give a message, and whether it wants a reply."""
    pickled, sizes, wants_reply = pickle.load(stream)
    return Message(pickled, [_read(stream, *own) for own in sizes]), wants_reply


def _read(stream: BufferedReader, size: int, is_readonly: bool) -> bytes | bytearray:
    content = stream.read(size) if is_readonly else bytearray(size)
    if (len(content) if is_readonly else stream.readinto(content)) < size:
        raise EOFError
    return content
