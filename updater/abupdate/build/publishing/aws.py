"""The endpoint, the region and the key of S3, from where AWS's own tools read them."""

import configparser
import json
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.process import run


@dataclass(frozen=True)
class Key:
    id: str = field(repr=False)
    secret: str = field(repr=False)
    token: str = field(repr=False)


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _section(path: Path, *names: str) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False, allow_no_value=True)
    try:
        parser.read(path.expanduser(), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):
        # The parser's words would quote the line, which may hold a key.
        raise Error(f"{path} is not an INI file", hint="Correct it.", code=Code.BAD_SETTING) from None
    return {key: text for name in names if name in parser for key, text in parser[name].items() if text}


def _profile() -> dict[str, str]:
    name = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default"
    sections = ["default", "profile default"] if name == "default" else [f"profile {name}"]
    config = _section(Path(_variable("AWS_CONFIG_FILE") or "~/.aws/config"), *sections)
    return config | _section(Path(_variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"), name)


def _key_in_environment() -> Key | None:
    name, secret = _variable("AWS_ACCESS_KEY_ID"), _variable("AWS_SECRET_ACCESS_KEY")
    return Key(name, secret, _variable("AWS_SESSION_TOKEN")) if name and secret else None


def endpoint() -> str:
    """Empty for S3 itself."""
    if not (url := _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or _profile().get("endpoint_url")):
        return ""
    url = url.rstrip("/") if "://" in url else f"https://{url.rstrip('/')}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isascii() or set(url) & set("@?# "):
        hint = "Set AWS_ENDPOINT_URL to https://HOST, without a login or a bucket."
        raise Error("the endpoint of S3 is not valid", hint=hint, code=Code.BAD_SETTING)
    return url


def region() -> str:
    """A profile's region goes with its key. It may be wrong for the host of a key in the environment."""
    named = _variable("AWS_REGION", "AWS_DEFAULT_REGION")
    return named if named or _key_in_environment() else _profile().get("region", "")


def ca_file() -> Path | None:
    name = _variable("AWS_CA_BUNDLE") or _profile().get("ca_bundle")
    return Path(name).expanduser() if name else None


def _key_from_program(command: str) -> Key:
    try:
        answer = json.loads(run(*shlex.split(command), environment=os.environ, secret=True).stdout)
        return Key(answer["AccessKeyId"], answer["SecretAccessKey"], answer.get("SessionToken") or "")
    except (ValueError, KeyError, TypeError):
        hint = "It has to print JSON with AccessKeyId and SecretAccessKey."
        raise Error(
            "the profile's credential_process gave no key", hint=hint, code=Code.BAD_SETTING
        ) from None


def _key_in_profile() -> Key | None:
    profile = _profile()
    if "role_arn" in profile or _variable("AWS_WEB_IDENTITY_TOKEN_FILE"):
        return None
    if (name := profile.get("aws_access_key_id")) and (secret := profile.get("aws_secret_access_key")):
        return Key(name, secret, profile.get("aws_session_token", ""))
    return _key_from_program(profile["credential_process"]) if "credential_process" in profile else None


def key() -> Key | None:
    """None if the login has to be asked of a service, as for a role or for single sign-on."""
    if found := _key_in_environment() or _key_in_profile():
        log.hide([found.id, found.secret, found.token])
    return found
