"""Chooses free loopback ports and reserves them."""

import socket
import sys

HOST = "127.0.0.1"


class Ports:
    """Free loopback ports by name, each chosen on first use.

    On Linux a port stays reserved until `close`, by a socket that is bound but does not listen. The kernel
    then offers the port to no other program, but still lets our server listen on it. So stacks that start
    together cannot collide, and a stopped server gets its port back.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._reservations: list[socket.socket] = []

    def __getitem__(self, name: str) -> int:
        while name not in self._numbers:
            reservation = socket.socket()
            self._reservations.append(reservation)
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((HOST, 0))
            if (number := reservation.getsockname()[1]) not in self._numbers.values():
                self._numbers[name] = number
            if sys.platform != "linux":
                reservation.close()
        return self._numbers[name]

    def url(self, name: str, scheme: str = "http") -> str:
        return f"{scheme}://{HOST}:{self[name]}"

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.close()
