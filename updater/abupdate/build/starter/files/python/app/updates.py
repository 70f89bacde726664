"""Passes a few routes of abupdate's API on to the page. access.py says who may use them."""

import asyncio
import json
from contextlib import closing

from fastapi import APIRouter, HTTPException
from fastapi.responses import JSONResponse

SOCKET = "/run/abupdate-api/act.sock"
# Each action's options, and the seconds to wait for its answer. The device goes on after that. An update
# stops this app, and a request that was still open would delay that.
ACTIONS = {
    "check": ({}, 60),
    "install": ({"activate": True}, 0.5),
    "activate": ({}, 0.5),
    "cancel": ({}, 60),
}

router = APIRouter(prefix="/api/updates")
reading: asyncio.Task[JSONResponse] | None = None


async def forward(method: str, route: str, options: dict[str, bool], seconds: float) -> JSONResponse:
    body = json.dumps(options)
    try:
        reader, writer = await asyncio.open_unix_connection(SOCKET)
        with closing(writer):
            writer.write(f"{method} /{route} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            head, _, answer = (await asyncio.wait_for(reader.read(), seconds)).partition(b"\r\n\r\n")
        return JSONResponse(json.loads(answer), int(head.split()[1]))
    except TimeoutError:
        if method == "POST":
            return JSONResponse({"result": "started"}, 202)
    except (OSError, ValueError):
        pass
    return JSONResponse({"error": "The device's updater does not answer."}, 503)


@router.get("/status")
async def status() -> JSONResponse:
    """All who ask at the same time share one answer, so no number of tabs keeps an action waiting."""
    global reading
    if not reading or reading.done():
        reading = asyncio.create_task(forward("GET", "status", {}, 60))
    return await asyncio.shield(reading)


@router.post("/{action}")
async def act(action: str) -> JSONResponse:
    if action not in ACTIONS:
        raise HTTPException(404)
    return await forward("POST", action, *ACTIONS[action])
