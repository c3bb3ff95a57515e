"""Reaching a bucket by its s3:// URL, with the credentials that the AWS tools would use."""

import configparser
import contextlib
import functools
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from obstore.exceptions import BaseError
from obstore.store import S3Store

from epaup.errors import InputError, UnavailableError

_URL = re.compile(r"s3://([A-Za-z0-9._-]+)(?:/([^?]*))?(?:\?([^@]*))?")
# A stream lasts as long as its reader needs, so it is silence that is limited.
CLIENT: Any = {"connect_timeout": "5s", "read_timeout": "20s", "timeout": "24h"}
# Short, since collection asks while it is the catalog's one writer. Callers try again.
RETRY: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=5)}
_UPLOAD_SECONDS = 540  # For 64 MiB at 1 Mbit/s.
_HINTS = {
    "NoSuchBucket": "make the bucket, or correct its name",
    "AccessDenied": "allow these credentials to list the bucket, and to get, put and delete in it",
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID, or AWS_PROFILE",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "ExpiredToken": "renew the AWS_* credentials",
    "RequestTimeTooSkewed": "set this machine's clock",
    "PermanentRedirect": "give the bucket's region as ?region=NAME or AWS_REGION",
    "AuthorizationHeaderMalformed": "give the bucket's region as ?region=NAME or AWS_REGION",
}


class Bucket:
    """`store` is at the URL's prefix. Use it inside `asking`."""

    def __init__(self, url: str) -> None:
        found = _URL.fullmatch(url)
        config: Any = dict(parse_qsl(found[3] or "")) if found else {}
        if not found or config.keys() - {"endpoint", "region"}:
            raise InputError(
                "the S3 URL is not s3://BUCKET/PREFIX, with at most ?endpoint=URL&region=NAME",
                "give credentials as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
            )
        endpoint = _endpoint(config.pop("endpoint", ""))
        if endpoint:
            config["aws_endpoint_url_s3"] = endpoint
        # Google Cloud Storage and Alibaba OSS have no call that deletes several objects.
        config["disable_bulk_delete"] = True
        self.is_encrypted = not endpoint.startswith("http:")
        self._name = found[1]
        self._prefix = (found[2] or "").strip("/")
        self._config = profile_settings() | config
        self.label = f"s3://{self._name}/{self._prefix}"
        self.store = self._open_store()

    @functools.cached_property
    def patient_store(self) -> S3Store:
        """For uploads: the limit on silence includes the time to send the parts in flight."""
        return self._open_store(read_timeout=f"{_UPLOAD_SECONDS}s")

    def _open_store(self, **client_options: str) -> S3Store:
        with self.asking():
            return S3Store(
                self._name,
                prefix=self._prefix or None,
                config=self._config,
                retry_config=RETRY,
                client_options=CLIENT | {"allow_http": not self.is_encrypted} | client_options,
            )

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Turn a failure into our own error, with S3's name for its cause."""
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # The body of a refusal can quote the request, and so a session's token.
            reason = re.split(r"[\n<]", str(error))[0].rstrip(": ")
            code = error_code(error)
            if code:
                reason += f" ({code})"
            hint = "check that the bucket exists and can be reached, and the AWS_* credentials"
            raise UnavailableError(
                f"{self.label} failed: {reason}", _HINTS.get(code, hint)
            ) from None


def _endpoint(given: str) -> str:
    variables = [os.environ.get(f"AWS_ENDPOINT{end}") for end in ("_URL_S3", "_URL", "")]
    endpoint = next(filter(None, [given, *variables]), "")
    if endpoint and not re.fullmatch(r"https?://[\w.:\[\]/-]+", endpoint, re.ASCII):
        raise InputError("the S3 endpoint is not a URL", "write it as https://HOST:PORT")
    return endpoint


def profile_settings() -> dict[str, str]:
    """The keys and region of the AWS profile, which obstore does not read. Variables come first."""
    if "AWS_ACCESS_KEY_ID" in os.environ or "AWS_WEB_IDENTITY_TOKEN_FILE" in os.environ:
        return {}
    chosen = os.environ.get("AWS_PROFILE")
    name = chosen or "default"
    profile = _read_section("AWS_CONFIG_FILE", "config", f"profile {name}")
    if name == "default":
        profile |= _read_section("AWS_CONFIG_FILE", "config", name)
    profile |= _read_section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name)
    has_keys = "aws_access_key_id" in profile and "role_arn" not in profile
    if chosen and not has_keys:
        # Going on would use the machine's role, which is not who the user asked to be.
        raise InputError(
            f"the AWS profile {name!r} does not exist, or has no keys of its own",
            "for single sign-on or a role, run `aws configure export-credentials --format env`, "
            "and set the variables that it prints",
        )
    wanted = []
    if has_keys:
        wanted += ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
    if "AWS_REGION" not in os.environ and "AWS_DEFAULT_REGION" not in os.environ:
        wanted.append("region")
    return {key: profile[key] for key in wanted if key in profile}


def _read_section(variable: str, file: str, section: str) -> dict[str, str]:
    path = Path(os.environ.get(variable) or f"~/.aws/{file}").expanduser()
    parser = configparser.RawConfigParser()
    try:
        parser.read(path, "utf-8")
    except (configparser.Error, UnicodeDecodeError):  # Its text would quote a line, or a key.
        raise InputError(f"{path} cannot be parsed", "check it with `aws configure list`") from None
    return dict(parser[section]) if parser.has_section(section) else {}


def error_code(error: Exception) -> str:
    """S3 names the cause in the body of its answer."""
    found = re.search(r"<Code>(\w{1,64})</Code>", str(error))
    return found[1] if found else ""
