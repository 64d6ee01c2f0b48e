"""The service that mesh.py calls. A connection's first byte asks for an echo or for a download."""

import contextlib
import random
import socket
import threading

PORT = 9001
ECHO, DOWNLOAD = b"e", b"d"
# A download repeats this until its caller hangs up.
BLOCK = random.Random(0).randbytes(1 << 20)


def serve(caller: socket.socket) -> None:
    with caller, contextlib.suppress(ConnectionError):
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        asked = caller.recv(1)
        while asked == DOWNLOAD:
            caller.sendall(BLOCK)
        while received := caller.recv(4096):
            caller.sendall(received)


if __name__ == "__main__":
    listener = socket.create_server(("", PORT))
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]]).start()
