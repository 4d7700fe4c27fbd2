"""A bucket's settings and grants, as far as the user may read them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from pilothouse.clients import storage

_NO_RETRY = {"retry": None, "timeout": 5}  # `deploy` waits for this, and can do without it


@dataclass(frozen=True, kw_only=True)
class BucketPolicy:
    missing: bool = False
    soft_delete_s: int | None = None  # None: the settings could not be read
    versioned: bool = False
    grants: dict[str, set[str]] | None = None  # role -> members. Grants on the whole project are not included
    why_unread: str = ""


def read_policies(names: Iterable[str]) -> dict[str, BucketPolicy]:
    names = sorted(set(names))
    if not names:
        return {}
    try:
        client = storage.client("full_control")  # no narrower scope reads grants
    except storage.StorageError:
        return dict.fromkeys(names, BucketPolicy(why_unread="there are no Google credentials here"))
    with ThreadPoolExecutor(storage.PARALLEL) as pool:
        return dict(zip(names, pool.map(lambda name: _read(client, name), names), strict=True))


def _read(client: Any, name: str) -> BucketPolicy:
    import requests
    from google.api_core.exceptions import GoogleAPIError, NotFound
    from google.auth.exceptions import GoogleAuthError

    policy = BucketPolicy()
    try:
        bucket = client.get_bucket(name, **_NO_RETRY)
        kept_s = bucket.soft_delete_policy.retention_duration_seconds or 0
        policy = BucketPolicy(soft_delete_s=kept_s, versioned=bucket.versioning_enabled)
        grants: dict[str, set[str]] = {}
        for binding in bucket.get_iam_policy(requested_policy_version=3, **_NO_RETRY).bindings:
            grants.setdefault(binding["role"], set()).update(binding["members"])
    except (GoogleAPIError, GoogleAuthError, requests.RequestException, ValueError) as error:
        code = getattr(error, "code", None)
        why = f"HTTP {int(code)}" if code else type(error).__name__
        return replace(policy, missing=isinstance(error, NotFound) and policy.soft_delete_s is None, why_unread=why)
    return replace(policy, grants=grants)
