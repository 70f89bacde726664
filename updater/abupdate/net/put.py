"""Storing one small object: in an S3 bucket, or on any host that takes a PUT."""

import email.utils
import hashlib
import re
import time
from dataclasses import replace
from urllib.parse import urlsplit

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.net.client import Client, Refused
from abupdate.net.settings import HttpSettings
from abupdate.net.transfer import Fault

_MOST_SKEW = 240  # seconds. Hosts allow from five to fifteen minutes.


def region_of(url: str) -> str:
    """As Amazon, Backblaze and others name it in their hosts. The rest take Amazon's first."""
    host = urlsplit(url).hostname or ""
    named = re.findall(r"(?:^|\.)s3[.-](?:dualstack\.)?([a-z]+(?:-[a-z]+)+-\d+)(?=\.)", host)
    return str(named[-1]) if named else "us-east-1"


def put(url: str, data: bytes, link: HttpSettings, *, skew: float = 0) -> float:
    """`skew` is how far the host's clock is ahead of ours. Returns it, for the next time.

    S3 refuses a request with a wrong date, and a device may have no clock. The refusal has the right one.
    """
    # A redirect may lead to a captive portal, whose page would pass for success.
    client = Client(url, replace(link, home=url, patient=False, redirects=False))
    try:
        try:
            _send(client, data, skew if link.s3 else None)
        except Refused as refusal:
            if not link.s3 or (found := _skew(refusal)) is None or abs(found - skew) < _MOST_SKEW:
                raise
            _send(client, data, skew := found)
    except Error as error:
        error.args = (str(error).replace("cannot fetch", "cannot store", 1),)
        raise
    return skew


def _send(client: Client, data: bytes, skew: float | None) -> None:
    headers = {"Content-Type": "text/plain"}
    if skew is not None:
        headers["X-Amz-Date"] = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + skew))
        headers["X-Amz-Content-Sha256"] = hashlib.sha256(data).hexdigest()
    try:
        answer = client.open(headers, "PUT", data)
    except Fault as fault:
        client.wait_out(fault)
        raise
    answer.close()
    if answer.status >= 300:
        raise Error(f"cannot store {client.name}: HTTP {answer.status}", code=Code.BAD_ANSWER)


def _skew(refusal: Refused) -> float | None:
    with log.ignoring("reading the host's date", ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(refusal.date).timestamp() - time.time()
    return None
