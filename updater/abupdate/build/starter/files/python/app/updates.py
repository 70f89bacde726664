"""Passes a few routes of abupdate's API on to the page. access.py says who may use them."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import APIRouter, HTTPException
from fastapi.responses import StreamingResponse

SOCKET = "/run/abupdate-api/act.sock"

router = APIRouter(prefix="/api/updates")


async def forward(method: str, route: str) -> StreamingResponse:
    reader, writer = await asyncio.open_unix_connection(SOCKET)
    writer.write(f"{method} /{route} HTTP/1.0\r\n\r\n".encode())
    head = await reader.readuntil(b"\r\n\r\n")

    async def body() -> AsyncIterator[bytes]:
        try:
            while data := await reader.read(65536):
                yield data
        finally:
            writer.close()

    return StreamingResponse(body(), int(head.split()[1]), media_type="application/json")


@router.get("/{route}")
async def read(route: str) -> StreamingResponse:
    if route not in ("status", "events"):
        raise HTTPException(404)
    return await forward("GET", route)


@router.post("/{route}")
async def act(route: str) -> StreamingResponse:
    if route not in ("check", "install", "reboot"):
        raise HTTPException(404)
    return await forward("POST", route)
