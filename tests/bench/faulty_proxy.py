"""An HTTP proxy on loopback that fails some requests. The kernel moves the bodies."""

import contextlib
import itertools
import os
import re
import socket
import socketserver
import threading

REFUSAL = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n"


def move(source, target, count=1 << 62):
    """Up to the source's end."""
    out, into = os.pipe()
    try:
        while count and (taken := os.splice(source.fileno(), into, min(count, 1 << 16))):
            count -= taken
            while taken:
                taken -= os.splice(out, target.fileno(), taken)
    finally:
        os.close(out)
        os.close(into)


def read_head(client):
    """It leaves the body in the socket."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (seen := client.recv(8192, socket.MSG_PEEK)):
            raise ConnectionResetError
        end = (head + seen).find(b"\r\n\r\n")
        head += client.recv(len(seen) if end < 0 else end + 4 - len(head))
    return head


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.store_port)) as store:
            for end in (store, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self.pass_replies, args=[store], daemon=True)
            replies.start()
            with contextlib.suppress(OSError):
                self.pass_requests(store)
            for end in (self.request, store):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            replies.join()

    def pass_replies(self, store):
        with contextlib.suppress(OSError):
            move(store, self.request)
            self.request.shutdown(socket.SHUT_RDWR)

    def pass_requests(self, store):
        """Failures take turns: a 503 after the whole body, and a cut in the middle of it."""
        client, proxy = self.request, self.server
        while True:
            head = read_head(client)
            length = re.search(rb"(?im)^content-length: *(\d+)", head)
            length = int(length[1]) if length else 0
            fails = proxy.one_in and next(proxy.numbers) % proxy.one_in == 0
            proxy.failures += bool(fails)
            if fails and proxy.failures % 2:
                with open(os.devnull, "wb") as nowhere:
                    move(client, nowhere, length)
                client.sendall(REFUSAL)
                continue
            store.sendall(head)
            move(client, store, length // 2 if fails else length)
            if fails:
                return


@contextlib.contextmanager
def faulty_proxy(store_port, one_in):
    """With `one_in` 0, none fails."""
    socketserver.ThreadingTCPServer.request_queue_size = 128
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.store_port, proxy.one_in, proxy.daemon_threads = store_port, one_in, True
        proxy.numbers, proxy.failures = itertools.count(1), 0
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
