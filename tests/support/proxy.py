"""A TCP proxy in front of Redis that drops replies."""

import socket
import threading
from contextlib import suppress

# The RESP encoding of the status that the commit script returns on success.
COMMITTED_REPLY = b"$9\r\ncommitted"


def _start_thread(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


class LossyProxy:
    """Closes the connection in place of the next `replies_to_drop` commit acknowledgements."""

    def __init__(self, redis_port):
        self.replies_to_drop = 0
        self.dropped_reply_count = 0
        self._redis_address = ("127.0.0.1", redis_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        _start_thread(self._accept_connections)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                _start_thread(self._proxy_connection, client)

    def _proxy_connection(self, client):
        with suppress(OSError), client, socket.create_connection(self._redis_address) as server:
            request_thread = _start_thread(self._forward_bytes, client, server)
            self._forward_bytes(server, client)
            request_thread.join()

    def _forward_bytes(self, source, destination):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65_536):
                if self.replies_to_drop > 0 and COMMITTED_REPLY in data:
                    self.replies_to_drop -= 1
                    self.dropped_reply_count += 1
                    break
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._listener.close()
