"""Serves the working directory on ports 80 and 443, with keep-alive. `site.rs` lists the paths."""

import base64
import hashlib
import os
import socket
import ssl
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

# RFC 6455, section 1.3.
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if ".git/" in path:
            self.run_git(path, query)
        elif path == "/redirect":
            self.reply(302, {"Location": query})
        elif path == "/sum":
            self.reply(200, {}, hashlib.sha256(self.read_body()).hexdigest().encode() + b"\n")
        elif path == "/websocket" and self.headers["Upgrade"] == "websocket":
            self.upgrade_and_echo()
        else:
            super().do_GET()

    do_POST = do_PUT = do_GET

    def read_body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def reply(self, status: int, fields: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (fields | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def run_git(self, path: str, query: str) -> None:
        variables = {
            "GIT_PROJECT_ROOT": os.getcwd(),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "REMOTE_USER": "lab",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
        }
        output = subprocess.check_output(["/usr/bin/git", "http-backend"], input=self.read_body(), env=variables)
        head, _, body = output.partition(b"\r\n\r\n")
        self.reply(200, dict(line.split(": ", 1) for line in head.decode().splitlines()), body)

    def upgrade_and_echo(self) -> None:
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        while data := self.rfile.read1():
            self.wfile.write(data)
        self.close_connection = True

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        with open("../requests", "a") as log:
            print(self.headers["Host"], self.command, self.path, file=log)


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6

    def server_bind(self) -> None:
        # The base class would look up our own name.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("../certificate.pem", "../key.pem")
plain, secure = Server(("::", 80), Handler), Server(("::", 443), Handler)
secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
threading.Thread(target=plain.serve_forever).start()
secure.serve_forever()
