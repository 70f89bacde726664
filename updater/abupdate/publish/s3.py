"""A folder in S3, or in compatible storage, through AWS's own library.

Debian's rclone would send an ACL and a signed Accept-Encoding, which some hosts refuse.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions, utils
from botocore.config import Config

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.publish.location import Location
from abupdate.publish.server import Server, Stored

PART = 32 * 1024**2
_READERS = 16
# Whoever writes an object can encrypt or archive it. That must not keep the others from being read.
_UNREADABLE = ("InvalidRequest", "InvalidObjectState", "KMS.")
_TRANSFER = TransferConfig(multipart_threshold=PART, multipart_chunksize=PART, use_threads=False)
_CONFIG = Config(
    # R2, B2 and Google do not all take the checksums that the library would add.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    # R2 and Google refuse a second write of a name within a second.
    retries={"mode": "legacy", "max_attempts": 6},
    max_pool_connections=_READERS,
)


def _fail_if_untrusted(caught_exception: Exception | None, **_: object) -> None:
    """The library would try again for up to a minute, and get the same certificate."""
    if isinstance(caught_exception, exceptions.SSLError) and "CERTIFICATE_VERIFY" in str(caught_exception):
        raise caught_exception


def _time(text: str) -> Any:
    """The library's own parser would take most of the time of a long listing."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return utils.parse_timestamp(text)


class S3(Server):
    def __init__(self, location: Location) -> None:
        self.name, self._bucket = location.name, location.host
        self._prefix = f"{location.path}/" if location.path else ""
        with self._explained():
            core = botocore.session.get_session()
            core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_time)
            session = boto3.Session(botocore_session=core, region_name=os.environ.get("AWS_REGION") or None)
            if login := session.get_credentials():
                log.hide(filter(None, login.get_frozen_credentials()))
            self._session = session
            self._client = self._connect(_CONFIG)

    def _connect(self, config: Config) -> Any:
        client = self._session.client("s3", config=config)
        client.meta.events.register(
            "before-send", lambda request, **_: log.debug(f"request: {request.method} {request.url}")
        )
        client.meta.events.register("needs-retry", _fail_if_untrusted)
        return client

    @contextmanager
    def _explained(self) -> Iterator[None]:
        hint = "Check the bucket, AWS_ENDPOINT_URL, AWS_REGION, and the key and its rights."
        try:
            yield
        except (exceptions.BotoCoreError, exceptions.ClientError, Boto3Error, ValueError) as error:
            cause, code = str(error), Code.UNREACHABLE
            if isinstance(answer := error.__context__ or error, exceptions.ClientError):
                cause, code = (
                    f"HTTP {answer.response['ResponseMetadata']['HTTPStatusCode']}: {answer}",
                    Code.REFUSED,
                )
            elif isinstance(error, exceptions.SSLError):
                hint, code = "If the host has a CA of its own, name it in AWS_CA_BUNDLE.", Code.TLS_FAILED
            raise Error(f"{self.name}: {log.without_secrets(cause)}", hint=hint, code=code) from None

    def list(self) -> dict[str, Stored]:
        files = {}
        with self._explained():
            pages = self._client.get_paginator("list_objects")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/"):
                if "IsTruncated" not in page:  # a web page must not pass for an empty folder
                    hint = "Check AWS_ENDPOINT_URL."
                    raise Error(
                        f"{self.name}: the host's answer is no listing", hint=hint, code=Code.BAD_ANSWER
                    )
                for item in page.get("Contents", []):
                    # A web console makes a folder as an object whose name ends with a slash.
                    if (name := item["Key"].removeprefix(self._prefix)) and "/" not in name:
                        files[name] = Stored(
                            item["Size"], item["LastModified"].timestamp(), item.get("ETag", "")
                        )
        return files

    def download(self, name: str, path: Path) -> None:
        with self._explained(), path.open("wb") as file:
            body = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"]
            file.writelines(body.iter_chunks(1024**2))

    def read(self, names: Sequence[str], limit: int) -> Iterator[tuple[str, bytes]]:
        def start_of(name: str) -> bytes | None:
            with self._explained():
                try:
                    answer = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)
                except exceptions.ClientError as refusal:
                    if (code := refusal.response["Error"].get("Code", "")) == "NoSuchKey":
                        return None
                    if code.startswith(_UNREADABLE):
                        return b""
                    raise
                with closing(answer["Body"]) as body:
                    # Only a whole read is checked against the length, and frees the connection.
                    return bytes(body.read(None if answer.get("ContentLength", limit) < limit else limit))

        with ThreadPoolExecutor(_READERS) as pool:
            for at in range(0, len(names), 1000):
                some = names[at : at + 1000]
                found = zip(some, pool.map(start_of, some), strict=True)
                yield from ((name, data) for name, data in found if data is not None)

    def is_public(self, name: str | None) -> bool:
        with self._explained():
            stranger = self._connect(_CONFIG.merge(Config(signature_version=UNSIGNED)))
            requests = [(stranger.list_objects, {"Prefix": self._prefix, "Delimiter": "/", "MaxKeys": 1})]
            requests += [(stranger.head_object, {"Key": self._prefix + name})] if name else []
            for request, options in requests:
                try:
                    request(Bucket=self._bucket, **options)
                    return True
                except exceptions.ClientError as refusal:
                    if refusal.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
                        raise  # that is no answer
        return False

    def upload(self, path: Path, name: str, *, caching: str) -> None:
        with self._explained():
            headers = {"CacheControl": caching}
            self._client.upload_file(str(path), self._bucket, self._prefix + name, headers, Config=_TRANSFER)

    def delete(self, name: str) -> None:
        # Unlike S3, Google tells if there was nothing to delete.
        with self._explained(), log.ignoring(f"deleting {name}", self._client.exceptions.NoSuchKey):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)
