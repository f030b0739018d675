"""A result as a record holds it. The workers' codec applies, as it does in a history."""

import base64
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter


async def pack(converter: DataConverter, value: Any) -> str:
    if value is None:
        return ""
    (payload,) = await converter.encode([value])
    return base64.b64encode(payload.SerializeToString()).decode()


async def unpack(converter: DataConverter, result: str) -> Any:
    return (await converter.decode([Payload.FromString(base64.b64decode(result))]))[0] if result else None
