"""A loopback gateway before the Temporal dev server, which itself has neither TLS nor authentication."""

import asyncio
import ssl
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.support.certificates import self_signed

SERVER_NAME = "temporal.test"
# HPACK's Huffman code gives these the five-bit numbers 0 to 9, so a key made of them is found undecoded.
KEY_ALPHABET = "012aceiost"
_HEADERS, _SETTINGS = 1, 4


class Authority:
    def __init__(self, folder, name):
        self._folder, (self.pem, self._key) = folder, self_signed(name)
        self.file = folder / f"{name}.crt"
        self.file.write_bytes(self.pem)

    def issue(self, name):
        """The files of a certificate and its key. The SDK takes no self-signed authority as a peer."""
        pem, key = self_signed(name)
        request, own = x509.load_pem_x509_certificate(pem), x509.load_pem_x509_certificate(self.pem)
        names = request.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        validity = own.not_valid_before_utc, own.not_valid_after_utc
        certificate = x509.CertificateBuilder(
            own.subject, request.subject, request.public_key(), request.serial_number, *validity, [names]
        ).sign(serialization.load_pem_private_key(self._key, None), hashes.SHA256())
        files = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        files[0].write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        files[1].write_bytes(key)
        return files


class _Alerting(ssl.SSLObject):
    def do_handshake(self):
        """Send the alert of a failed handshake, as Temporal's servers do. asyncio would only hang up."""
        try:
            super().do_handshake()
        except ssl.SSLError:
            raise ssl.SSLWantReadError from None


class Gateway:
    """With an `authority` it speaks TLS, and with `mutual` wants a client certificate from that authority.

    With an `api_key` it answers UNAUTHENTICATED on a connection whose first call lacks the key.
    """

    def __init__(self, upstream, authority=None, *, mutual=False, api_key=None):
        self._upstream, self._api_key, self._tls = upstream.split(":"), api_key, None
        self._connections, self._open = set(), True
        if authority:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.sslobject_class = _Alerting
            self._tls.set_alpn_protocols(["h2"])
            self._tls.load_cert_chain(*authority.issue(SERVER_NAME))
            self._tls.load_verify_locations(authority.file)
            self._tls.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0, ssl=self._tls)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def cut(self):
        """Hang up on every connection, now and until `restore`."""
        self._open = False
        for connection in self._connections:
            connection.cancel()

    def restore(self):
        self._open = True

    def replace_key(self, api_key):
        self._api_key = api_key
        self.cut()
        self.restore()

    def _accept(self, reader, writer):
        if not self._open:
            writer.transport.abort()
            return
        connection = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(lambda _: writer.transport.abort())

    async def _serve(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            opening, frame = await reader.readexactly(24), b""
            while frame[3:4] != bytes([_HEADERS]):
                opening += (frame := await _read_frame(reader))
            if self._api_key and not _holds(frame, self._api_key):
                await _refuse(reader, writer, frame)
            answers, requests = await asyncio.open_connection(*self._upstream)
            requests.write(opening)
            await asyncio.gather(_copy(reader, requests), _copy(answers, writer))


async def _copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.transport.abort()


async def _read_frame(reader):
    head = await reader.readexactly(9)
    return head + await reader.readexactly(int.from_bytes(head[:3]))


def _frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream + payload


def _holds(frame, key):
    return "".join(f"{KEY_ALPHABET.index(c):05b}" for c in key) in "".join(f"{byte:08b}" for byte in frame)


async def _refuse(reader, writer, frame):
    """Answer every call with gRPC's status 16, until the client hangs up."""
    fields = {b":status": b"200", b"content-type": b"application/grpc", b"grpc-status": b"16"}
    block = b"".join(bytes([0, len(name), *name, len(value), *value]) for name, value in fields.items())
    writer.write(_frame(_SETTINGS, 0, bytes(4)) + _frame(_SETTINGS, 1, bytes(4)))
    while True:
        if frame[3] == _HEADERS:
            writer.write(_frame(_HEADERS, 5, frame[5:9], block))
        frame = await _read_frame(reader)
