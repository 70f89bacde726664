# The libraries are loaded once, so a reload takes only as long as the app's own code.
import importlib

for name in (
    "anyio._backends._asyncio",
    "fastapi",
    "sqlite3",
    "uvicorn.lifespan.on",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
):
    importlib.import_module(name)

bind = "0.0.0.0:8080"
worker_class = "uvicorn_worker.UvicornWorker"
graceful_timeout = 1
timeout = 120
