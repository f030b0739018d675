"""The program's own payload codec. It needs the package `cryptography`."""

from collections.abc import Sequence
from dataclasses import replace

from cryptography.fernet import Fernet
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec

ENCRYPTED = b"binary/encrypted"


class Encryption(PayloadCodec):
    def __init__(self, key: str | bytes) -> None:
        self._fernet = Fernet(key)

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [
            Payload(metadata={"encoding": ENCRYPTED}, data=self._fernet.encrypt(payload.SerializeToString()))
            for payload in payloads
        ]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Plain payloads pass, so a signal from a client without the key still arrives."""
        return [
            Payload.FromString(self._fernet.decrypt(payload.data))
            if payload.metadata.get("encoding") == ENCRYPTED
            else payload
            for payload in payloads
        ]


def encrypting(converter: DataConverter, key: str | bytes) -> DataConverter:
    """The failure converter matters too: by default, error messages do not go through the codec."""
    return replace(
        converter,
        payload_codec=Encryption(key),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )
