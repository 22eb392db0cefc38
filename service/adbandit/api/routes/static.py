"""Public pages: the snippet, the advertiser's page, the root redirect and the demo page."""

import gzip
import zlib
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from adbandit.api.routes.dashboard import PAGE_HEADERS

_STATIC_DIRECTORY = files("adbandit.api") / "static"
_ADVERTISER_PAGE = (_STATIC_DIRECTORY / "advertiser.html").read_bytes()
_SNIPPET = (_STATIC_DIRECTORY / "adbandit.js").read_bytes()
_GZIPPED_SNIPPET = gzip.compress(_SNIPPET)
_SNIPPET_ETAG = f'"{zlib.crc32(_SNIPPET):x}"'
_SNIPPET_HEADERS = {
    "cache-control": "public, max-age=3600, stale-while-revalidate=86400",
    "etag": f"W/{_SNIPPET_ETAG}",  # weak, because both encodings share it
    "vary": "accept-encoding",
    "access-control-allow-origin": "*",
    "cross-origin-resource-policy": "cross-origin",
    "x-content-type-options": "nosniff",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/adbandit.js", methods=["GET", "HEAD"])
async def get_snippet(request: Request) -> Response:
    if _SNIPPET_ETAG in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=_SNIPPET_HEADERS)
    if "gzip" in request.headers.get("accept-encoding", ""):
        headers = _SNIPPET_HEADERS | {"content-encoding": "gzip"}
        return Response(_GZIPPED_SNIPPET, headers=headers, media_type="text/javascript")
    return Response(_SNIPPET, headers=_SNIPPET_HEADERS, media_type="text/javascript")


@router.get("/advertiser")
async def get_advertiser_page() -> Response:
    """The page holds no data. Its script calls the API with the report key in the URL fragment."""
    return HTMLResponse(_ADVERTISER_PAGE, headers=PAGE_HEADERS)


@router.get("/demo")
async def get_demo_page(request: Request) -> Response:
    if not request.app.state.config.demo:
        raise HTTPException(404)
    return HTMLResponse((_STATIC_DIRECTORY / "demo.html").read_bytes())


@router.get("/")
async def redirect_to_start_page(request: Request) -> Response:
    # A relative URL is correct under a proxy's path prefix too.
    return RedirectResponse("demo" if request.app.state.config.demo else "dashboard")
