"""Sends Python objects between a job's own processes over a socket pair."""

import pickle
import socket
import threading
from typing import Any

import numpy as np

LENGTH_BYTES = 8


class Channel:
    """Unlike `multiprocessing.Connection`, it moves an array in one system call, without holding the GIL."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._call_lock = threading.Lock()

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=buffers.append)
        header = pickle.dumps((body, [buffer.raw().nbytes for buffer in buffers]))
        self.connection.sendall(len(header).to_bytes(LENGTH_BYTES) + header)
        for buffer in buffers:
            self.connection.sendall(buffer.raw())

    def receive(self) -> Any:
        """The next message. Raises ConnectionError once the other process has closed its end."""
        body, buffer_sizes = pickle.loads(self._read(int.from_bytes(self._read(LENGTH_BYTES))))
        return pickle.loads(body, buffers=[self._read(size) for size in buffer_sizes])

    def call(self, *request: object) -> Any:
        """Send `request` and return the reply, or raise the reply if it is an exception."""
        with self._call_lock:
            self.send(request)
            reply = self.receive()
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def _read(self, byte_count: int) -> memoryview:
        remainder = buffer = np.empty(byte_count, np.uint8).data
        while remainder:
            if not (received := self.connection.recv_into(remainder, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            remainder = remainder[received:]
        return buffer
