"""Counts visits in a database, which falls back with the release."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import access
import updates
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

DATABASE = Path(os.environ.get("STATE_DIRECTORY", "."), "app.db")
PAGE = Path(__file__).with_name("index.html")

app = FastAPI()
app.add_middleware(access.Guard)
app.include_router(updates.router)


def query(statement: str) -> list[tuple[int]]:
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS visits (time TEXT DEFAULT CURRENT_TIMESTAMP)")
        return database.execute(statement).fetchall()


@app.get("/api/visits")
def visits() -> int:
    return query("SELECT count(*) FROM visits")[0][0]


@app.get("/", response_class=HTMLResponse)
def page() -> str:
    query("INSERT INTO visits DEFAULT VALUES")
    return PAGE.read_text("utf-8").replace("{greeting}", "Hello").replace("{visits}", str(visits()))
