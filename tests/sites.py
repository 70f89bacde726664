"""Channels, and the real nginx that serves them."""

import datetime
import ipaddress
import json
import select
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from trees import put


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def listening(command, port, **options):
    """Runs a server, which dies with this process."""
    with subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *map(str, command)], **options) as process:
        try:
            while True:
                assert process.poll() is None, f"{command} has ended"
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


class Hit(NamedTuple):
    status: int
    received: int  # bytes of HTTP, as nginx counts them
    sent: int
    name: str


class Site:
    def __init__(self, work, cli, key_file):
        self.work, self.folder, self.port = work, work / "www", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._cli, self._key_file, self._seen = cli, key_file, 0
        self.folder.mkdir(parents=True)

    def publish(self, *arguments, channel="stable"):
        options = ["--to", self.folder, "--channel", channel, "--key", self._key_file, "--json"]
        return json.loads(self._cli("publish", *arguments, *options).stdout)

    def recall(self, version, *, with_data):
        """With None, it is on offer again."""
        options = (
            ["--reinstate"]
            if with_data is None
            else ["--recall", "--with-data" if with_data else "--keep-data"]
        )
        return self.publish(version, *options, "--deltas", 0)

    def serve(self, directives="", listen=""):
        temporary = "".join(
            f"{kind}_temp_path {self.work};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        configuration = f"""
            daemon off; master_process off; user root; pid {self.work}/pid; events {{}}
            http {{
                {temporary}
                log_format hits '$status $request_length $bytes_sent $uri';
                access_log {self.work}/hits hits;
                server {{ listen 127.0.0.1:{self.port} {listen}; root {self.folder}; {directives} }}
            }}"""
        return listening(
            ["nginx", "-e", "stderr", "-c", put(self.work, "nginx.conf", configuration)], self.port
        )

    def hits(self):
        """The requests since the last call."""
        # It has one process, so it has logged the earlier requests once it answers this one.
        with socket.create_connection(("127.0.0.1", self.port)) as mark:
            mark.sendall(b"GET /mark HTTP/1.0\r\n\r\n")
            mark.recv(1)
        lines = (self.work / "hits").read_text().splitlines()
        rows, self._seen = [line.split() for line in lines[self._seen :]], len(lines)
        return [Hit(*map(int, row[:3]), row[3][1:]) for row in rows if row[3:] not in ([], ["/mark"], ["-"])]


def certificate(folder, name, issuer=None, *, from_day=-1):
    """Writes NAME.pem and NAME.key. Without an issuer, it is a CA's."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    start = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=from_day)
    issuer_name, issuer_key = issuer or (subject, key)
    signed = (
        x509.CertificateBuilder(
            issuer_name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            start,
            start + datetime.timedelta(9),
        )
        .add_extension(x509.BasicConstraints(not issuer, None), critical=True)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(issuer_key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    put(folder, f"{name}.pem", signed.public_bytes(pem))
    put(folder, f"{name}.key", key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return subject, key


@contextmanager
def counting_relay(port):
    """Gives its own port, and a list of the sizes of all that passes, in either direction.

    `port` may be a function, which chooses one for each client.
    """
    sizes = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            address = "127.0.0.1", port(self.request) if callable(port) else port
            with socket.create_connection(address) as host, suppress(ConnectionError):
                other = {self.request: host, host: self.request}
                while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                    sizes.append(len(data))
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1], sizes
        server.shutdown()
