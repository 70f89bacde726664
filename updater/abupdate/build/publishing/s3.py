"""A folder in S3-compatible storage, through libcurl.

The rclone of Debian and Ubuntu cannot be told to leave out what such hosts refuse: an ACL (Backblaze B2)
and a signed Accept-Encoding (Google). These requests have only what all of them take.
"""

import base64
import hashlib
import itertools
import time
from collections.abc import Mapping
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

import pycurl

from abupdate import __version__, log, progress
from abupdate.build.publishing import aws, sigv4
from abupdate.build.publishing.location import Location
from abupdate.build.publishing.server import Server, Stored
from abupdate.errors import Code, Error
from abupdate.net.client import BACKOFF
from abupdate.net.settings import HttpSettings
from abupdate.net.transfer import Fault, Transfer, tls_options

# A larger file goes in parts, since one request takes at most 5 GB, and a fault repeats all of it.
PART = 32 * 1024**2
# B2 answers 500 and 503 in normal service. R2 and Google answer 429 to two writes of a name in one second.
_TRANSIENT = {408, 429, 500, 502, 503, 504}
# In seconds. Only what comes in counts for a Transfer's own limit, so that has to last for a whole part.
_STALLED, _SLOWEST = 120, 3600
_CHUNK = 1024**2
_OPTIONS: dict[int, object] = {
    pycurl.USERAGENT: f"abupdate/{__version__}",
    pycurl.BUFFERSIZE: _CHUNK // 4,
    pycurl.CONNECTTIMEOUT: _STALLED,
    pycurl.LOW_SPEED_LIMIT: 1,
    pycurl.LOW_SPEED_TIME: _STALLED,
}


class _Answer(NamedTuple):
    status: int
    etag: str
    body: bytes


def _text(element: ElementTree.Element, tag: str) -> str:
    """Google has a namespace of its own."""
    return element.findtext(f"{{*}}{tag}", "")


def _receive(transfer: Transfer, into: Path | None) -> _Answer:
    log.debug(f"answer: HTTP {transfer.status}")
    if into and transfer.status < 300:
        with into.open("wb") as file:
            while data := transfer.read(_CHUNK):
                file.write(data)
    return _Answer(transfer.status, transfer.headers.get("etag", ""), transfer.read(16 * _CHUNK))


def _reason(answer: _Answer) -> str:
    words = ""
    with log.ignoring("reading the host's reason", ElementTree.ParseError):
        error = ElementTree.fromstring(answer.body)
        words = ": ".join(filter(None, (_text(error, "Code"), _text(error, "Message"))))
    return " ".join(f"HTTP {answer.status} {words}".split())


class S3(Server):
    def __init__(self, location: Location, endpoint: str, key: aws.Key) -> None:
        self.name, self._key = location.name, key
        self._bucket = f"{endpoint}/{location.host}"
        self._prefix = f"{location.path}/" if location.path else ""
        self._region, self._ca_file = aws.region() or "us-east-1", aws.ca_file()

    def _start(self, method: str, url: str, headers: Mapping[str, str], body: bytes) -> Transfer:
        options: dict[int, object] = {**_OPTIONS, pycurl.URL: url, pycurl.CUSTOMREQUEST: method}
        if method in ("PUT", "POST"):
            options[pycurl.POSTFIELDS] = body
            headers = {"Content-Type": "application/octet-stream", **headers}
        if body:
            md5 = hashlib.md5(body, usedforsecurity=False)
            headers = {"Content-MD5": base64.b64encode(md5.digest()).decode(), **headers}
        headers = sigv4.signed(method, url, headers, body, key=self._key, region=self._region)
        options[pycurl.HTTPHEADER] = [f"{name}: {text}".encode() for name, text in headers.items()]
        link = HttpSettings(ca_file=self._ca_file, timeout=_SLOWEST)
        log.debug(f"request: {method} {url}")
        try:
            options |= tls_options(link, identify=False) if url.startswith("https:") else {}
            return Transfer(self.name, link, options)
        except Error as error:
            error.hint = "Check AWS_ENDPOINT_URL. If the host has a CA of its own, name it in AWS_CA_BUNDLE."
            raise

    def _request(
        self,
        method: str,
        name: str = "",
        query: Mapping[str, str] = {},
        *,
        headers: Mapping[str, str] = {},
        body: bytes = b"",
        into: Path | None = None,
    ) -> _Answer:
        """For the bucket itself, if there is no `name`."""
        url = self._bucket + (f"/{quote(self._prefix + name)}" if name else "")
        url += f"?{urlencode(sorted(query.items()), quote_via=quote)}" if query else ""
        delays = iter(BACKOFF)
        while True:
            try:
                with closing(self._start(method, url, headers, body)) as transfer:
                    answer = _receive(transfer, into)
                # Unlike S3, Google tells if there was nothing to delete.
                if answer.status < 300 or (method, answer.status) == ("DELETE", 404):
                    return answer
                if answer.status in _TRANSIENT:
                    raise Fault(_reason(answer))
                raise self._failure(_reason(answer), Code.REFUSED)
            except Fault as fault:
                if (delay := next(delays, None)) is None:
                    raise self._failure(str(fault), Code.UNREACHABLE) from None
                progress.warn(f"{self._failure(str(fault), Code.UNREACHABLE)}; trying again in {delay} s")
                time.sleep(delay)

    def _failure(self, cause: str, code: Code) -> Error:
        hint = "Check the bucket, AWS_ENDPOINT_URL, AWS_REGION, and the key and its rights."
        return Error(f"{self.name}: {log.without_secrets(cause)}", hint=hint, code=code)

    def _document(self, answer: _Answer, kind: str) -> ElementTree.Element:
        """Status 200 may bring an error, or a web page, which must not pass for an empty folder."""
        with log.ignoring(f"reading a {kind}", ElementTree.ParseError):
            if (root := ElementTree.fromstring(answer.body.strip())).tag.rpartition("}")[2].startswith(kind):
                return root
        raise self._failure(f"the host's answer is no {kind}", Code.BAD_ANSWER)

    def list(self) -> dict[str, Stored]:
        files, query = {}, {"prefix": self._prefix, "delimiter": "/"}
        while True:
            page = self._document(self._request("GET", query=query), "ListBucketResult")
            keys = [_text(item, "Prefix") for item in page.iterfind("{*}CommonPrefixes")]
            for item in page.iterfind("{*}Contents"):
                keys.append(key := _text(item, "Key"))
                # A web console makes a folder as an object whose name ends with a slash.
                if (name := key.removeprefix(self._prefix)) and "/" not in name:
                    files[name] = self._stored(item)
            if _text(page, "IsTruncated") != "true":
                return files
            marker = _text(page, "NextMarker") or max(keys, default="")
            if marker in ("", query.get("marker")):
                raise self._failure("the host's listing does not go on", Code.BAD_ANSWER)
            query["marker"] = marker

    def _stored(self, item: ElementTree.Element) -> Stored:
        try:
            changed = datetime.fromisoformat(_text(item, "LastModified"))
            return Stored(int(_text(item, "Size")), changed.timestamp())
        except ValueError:
            raise self._failure("the host lists a file without size or time", Code.BAD_ANSWER) from None

    def download(self, name: str, path: Path) -> None:
        self._request("GET", name, headers={"Cache-Control": "no-cache"}, into=path)

    def upload(self, path: Path, name: str, *, caching: str) -> None:
        headers = {"Cache-Control": caching}
        if path.stat().st_size <= PART:
            self._request("PUT", name, headers=headers, body=path.read_bytes())
            return
        begun = self._request("POST", name, {"uploads": ""}, headers=headers)
        upload = {"uploadId": _text(self._document(begun, "InitiateMultipartUpload"), "UploadId")}
        try:
            self._upload_parts(path, name, upload)
        except BaseException:
            with log.ignoring("deleting the parts, which the host would charge for"):
                self._request("DELETE", name, upload)
            raise

    def _upload_parts(self, path: Path, name: str, upload: Mapping[str, str]) -> None:
        parts = ElementTree.Element("CompleteMultipartUpload")
        with path.open("rb") as file:
            for number in map(str, itertools.count(1)):
                if not (data := file.read(PART)):
                    break
                answer = self._request("PUT", name, {**upload, "partNumber": number}, body=data)
                part = ElementTree.SubElement(parts, "Part")
                ElementTree.SubElement(part, "PartNumber").text = number
                ElementTree.SubElement(part, "ETag").text = answer.etag
        headers = {"Content-Type": "application/xml"}
        ended = self._request("POST", name, upload, headers=headers, body=ElementTree.tostring(parts))
        self._document(ended, "CompleteMultipartUpload")

    def delete(self, name: str) -> None:
        self._request("DELETE", name)
