"""Sorts an endpoint's failures by what to do next."""

import math
import re
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Literal

import openai

from lineal.recipes.chat import ChatSettings

_NO_QUOTA = re.compile(r"insufficient_quota|billing_hard_limit|credit balance|insufficient (credit|balance)")


@dataclass(frozen=True, slots=True)
class Fault:
    """`passing` is worth a retry, `final` is not, and `invalid` may be due to this one request."""

    kind: Literal["passing", "final", "invalid"]
    cause: str
    fix: str
    retry_after: float = 0.0


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or a date; 0 if it is unreadable."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return max(seconds, 0.0) if math.isfinite(seconds) else 0.0


def read_fault(error: openai.APIError, settings: ChatSettings) -> Fault:
    """The cause quotes the server, so it may hold the key and be of any length."""
    if isinstance(error, openai.APITimeoutError):
        return Fault("passing", f"no reply in {settings.timeout:g} s", "Raise timeout or lower concurrency.")
    if not isinstance(error, openai.APIStatusError):
        cause = f"no connection ({error.__cause__ or error})"
        return Fault("passing", cause, "Check base_url, and that the server is up.")
    status, body = error.status_code, error.body
    said = body.get("message", body.get("detail", body)) if isinstance(body, dict) else body
    cause = f"HTTP {status} ({said})" if said else f"HTTP {status}"
    if status == 402 or (status in (400, 403, 429) and _NO_QUOTA.search(str(body).lower())):
        return Fault("final", cause, "The account's quota is used up: add credit.")
    if status in (408, 409, 429) or status >= 500:
        wait = retry_after(error.response.headers.get("retry-after", ""))
        fix = "Lower concurrency or raise retries." if status == 429 else "Check the server."
        return Fault("passing", cause, fix, wait)
    if status in (401, 403):
        name = settings.key_variable
        return Fault("final", cause, f"Check the key in {name}." if name else "Set key_variable.")
    if status in (400, 413, 422):
        return Fault("invalid", cause, "It refuses these settings: check model, max_tokens and the options.")
    return Fault("final", cause, "Check model and base_url, which usually ends in /v1.")
