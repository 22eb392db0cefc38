"""A minimal client for the admin API."""

import json
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from adbandit.errors import AdbanditError


class LoadTestError(AdbanditError):
    """A load test or benchmark could not run."""


@dataclass(frozen=True)
class AdminClient:
    url: str
    admin_key: str

    def send_request(self, method: str, path: str, body: object = None) -> Any:
        """Return the JSON of a successful response."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.admin_key}"}
        try:
            request = Request(self.url + path, data, headers, method=method)
            with urlopen(request, timeout=30) as response:
                return json.loads(response.read() or "null")
        except HTTPError as error:
            detail = error.read(300).decode(errors="replace")
            raise LoadTestError(
                f"{method} {self.url}{path} returned HTTP {error.code}: {detail}"
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            raise LoadTestError(f"{method} {self.url}{path} failed: {error}") from None

    def put_placement(self, placement: str, ads: dict[str, Any], **settings: object) -> None:
        self.send_request("PUT", f"/placements/{placement}", settings | {"ads": ads})

    def get_stats(self, placement: str) -> dict[str, Any]:
        return self.send_request("GET", f"/placements/{placement}/stats")
