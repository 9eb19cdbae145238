"""Small HTTP, HTTPS and SOCKS5 proxies. Whatever is asked for, they lead to one loopback port."""

import base64
import socket
import threading
from contextlib import contextmanager, suppress
from select import select
from socketserver import StreamRequestHandler, ThreadingTCPServer


@contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


def proxy(scheme, port, login=None, tls=None):
    """`.asked` lists the hosts that were let through. `login` is a user and a password."""

    class Handler(StreamRequestHandler):
        rbufsize = 0

        def setup(self):
            if scheme == "https":
                self.request = tls.wrap_socket(self.request, server_side=True)
            super().setup()

        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                if host := self.socks() if scheme == "socks5" else self.http(far):
                    server.asked.append(host)
                    _relay(self.request, far)

        def http(self, far):
            head = list(iter(lambda: self.rfile.readline().decode().strip(), ""))
            word = base64.b64encode(":".join(login or ()).encode()).decode()
            if login and f"Proxy-Authorization: Basic {word}" not in head:
                return self.wfile.write(b"HTTP/1.1 407 Login Required\r\n\r\n") and None
            method, target, _ = head[0].split()
            if method == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                return target.rpartition(":")[0]
            far.sendall("\r\n".join([*head, "", ""]).encode())
            return target.split("/")[2].rpartition(":")[0]

        def socks(self):
            def counted():
                return self.rfile.read(self.rfile.read(1)[0]).decode()

            self.rfile.read(1)
            method = "\2" if login else "\0"
            if method not in counted():
                return self.wfile.write(b"\5\xff") and None
            self.wfile.write(f"\5{method}".encode())
            if login:
                self.rfile.read(1)
                if (counted(), counted()) != login:
                    return self.wfile.write(b"\1\1") and None
                self.wfile.write(b"\1\0")
            by_name = self.rfile.read(4)[3] == 3
            host = counted() if by_name else socket.inet_ntoa(self.rfile.read(4))
            self.rfile.read(2)
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            return host

    server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.asked, server.address = [], f"127.0.0.1:{server.server_address[1]}"
    return serving(server)


def _relay(near, far):
    while True:
        for source in select([near, far], [], [])[0]:
            if not (data := source.recv(1 << 16)):
                return
            (far if source is near else near).sendall(data)
