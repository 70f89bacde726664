"""Signing a request to S3. libcurl could, but Debian 13's gets a plus sign in the query wrong."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from abupdate.build.publishing.aws import Key

_ALGORITHM = "AWS4-HMAC-SHA256"


def signed(
    method: str, url: str, headers: Mapping[str, str], body: bytes, *, key: Key, region: str
) -> dict[str, str]:
    """The headers to send. `url` has to be percent-encoded, with its query in sorted order."""
    parts, now = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    digest = hashlib.sha256(body).hexdigest()
    fields = {name.lower(): text for name, text in headers.items()}
    fields |= {"host": parts.netloc, "x-amz-date": now, "x-amz-content-sha256": digest}
    if key.token:
        fields["x-amz-security-token"] = key.token
    # A proxy may rewrite the others.
    names = sorted(name for name in fields if name.startswith(("host", "content-", "x-amz-")))
    lines = [f"{name}:{fields[name]}" for name in names]
    request = "\n".join([method, parts.path, parts.query, *lines, "", ";".join(names), digest])
    scope = [now[:8], region, "s3", "aws4_request"]
    statement = "\n".join([_ALGORITHM, now, "/".join(scope), hashlib.sha256(request.encode()).hexdigest()])
    signature = f"AWS4{key.secret}".encode()
    for text in (*scope, statement):
        signature = hmac.digest(signature, text.encode(), "sha256")
    login = f"Credential={key.id}/{'/'.join(scope)}, SignedHeaders={';'.join(names)}"
    return {**fields, "authorization": f"{_ALGORITHM} {login}, Signature={signature.hex()}"}
