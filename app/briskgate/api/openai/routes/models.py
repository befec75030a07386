"""/v1/models"""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from briskgate.api.access.caller import caller_of
from briskgate.api.json_response import json_response
from briskgate.api.state import gateway_of
from briskgate.chat.messages import Json
from briskgate.hashing import digest

router = APIRouter(prefix="/v1/models")


@router.get("")
@router.get("/", include_in_schema=False)
async def list_models(request: Request) -> Response:
    """Those that generate come first, since many chat clients take the first for their default."""
    names = gateway_of(request).catalog.names_for(caller_of(request).tenant)
    models = [_model(request, name) for name in names]
    models.sort(key=lambda model: model["task"] not in (None, "generate"))
    page: Json = {"object": "list", "data": models}
    if _is_anthropics(request):
        ids = [model["id"] for model in models] or [None]
        page |= {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return json_response(page)


@router.get("/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    return json_response(_model(request, name))


def _model(request: Request, name: str) -> Json:
    backend = gateway_of(request).catalog.resolve(name, tenant=caller_of(request).tenant)
    entry = backend.entry
    model: Json = {
        "id": name,
        "object": "model",
        "created": request.app.state.started,
        "owned_by": "briskgate",
        # A gateway in front sees from this that a name now stands for other weights.
        "root": digest(entry.model, entry.revision, str(entry.adapter)),
        "max_model_len": backend.stated_context,
        "task": backend.task,
    }
    if not _is_anthropics(request):
        return model
    return model | {
        "type": "model",
        "display_name": name,
        "created_at": f"{datetime.fromtimestamp(model['created'], UTC):%FT%TZ}",
        "lifecycle": "active",
        "max_input_tokens": backend.stated_context,
    }


def _is_anthropics(request: Request) -> bool:
    """Its clients list models at the same path."""
    return "anthropic-version" in request.headers
