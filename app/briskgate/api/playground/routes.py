"""The playground's page. It holds no data, and calls the API like any other client."""

from importlib import resources

from fastapi import APIRouter, Response

SCRIPTS = (
    *("main", "client", "elements", "fences", "markdown", "settings", "transcript"),
    "vendor/markdown-it",
)
FILES = {
    "/": ("index.html", "text/html"),
    "/playground/style.css": ("style.css", "text/css"),
    **{f"/playground/{name}.js": (f"{name}.js", "text/javascript") for name in SCRIPTS},
    "/playground/icon.svg": ("icon.svg", "image/svg+xml"),
}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
router = APIRouter(include_in_schema=False)


def _serve(path: str, name: str, media_type: str) -> None:
    content = (resources.files("briskgate.api.playground") / name).read_bytes()

    @router.get(path)
    async def playground_file() -> Response:
        return Response(content, headers=HEADERS, media_type=media_type)


for path, (name, media_type) in FILES.items():
    _serve(path, name, media_type)
