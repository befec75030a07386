import openai
import pytest
from openai.types.responses import Response

from briskgate.api.openai.fields import GenerationBody
from briskgate.api.openai.items import to_items
from briskgate.api.openai.responses import ResponseBody
from tests.support.server import named_events, user

PATH = "/v1/responses"


@pytest.fixture
def server(replica, store_flags):
    return replica(*store_flags)


def say(server, input_, after=None, **fields):
    previous = after and after.id
    return server.sdk.responses.create(
        model="", input=input_, previous_response_id=previous, **fields
    )


def test_a_response_is_retrieved_as_it_was_made_until_it_is_deleted(server):
    made = server.http.post(PATH, json={"input": "ok 🦉", "metadata": {"k": "v"}}).json()
    response = Response.model_validate(made)
    assert (response.output_text, response.status, response.metadata) == (
        "ok 🦉",
        "completed",
        {"k": "v"},
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (10, 8)
    assert server.http.get(f"{PATH}/{response.id}").json() == made

    server.sdk.responses.delete(response.id)
    for call in (server.sdk.responses.retrieve, server.sdk.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(response.id)
    with pytest.raises(openai.BadRequestError, match="no response"):
        say(server, "more", response)


def test_responses_chain_and_branch_and_instructions_do_not_carry_over(server):
    root = say(server, [{"role": "developer", "content": "S"}, *user("1")], instructions="I")
    left, right = say(server, "L", root), say(server, "R", root)
    tip = say(server, "L2", left)
    assert say(server, "<recite>", tip).output_text == "S|1|1|L|L|L2|L2|"
    assert say(server, "<recite>", right, instructions="J").output_text == "J|S|1|1|R|R|"
    inputs = server.sdk.responses.input_items.list(right.id, order="asc", limit=3)
    assert [item.content[0].text for item in inputs] == ["S", "1", "1", "R"]

    server.sdk.responses.delete(left.id)
    assert say(server, "<recite>", tip).output_text == "S|1|1|L2|L2|"


def test_a_conversation_is_shared_with_chat_and_takes_its_responses_with_it(server):
    id_ = server.sdk.conversations.create(items=user("waiting")).id
    first = server.sdk.responses.create(model="", conversation=id_)
    assert (first.output_text, first.conversation.id) == ("waiting", id_)
    say(server, "aside", first)
    server.chat("chat", conversation=id_)
    server.sdk.responses.delete(say(server, "stays", conversation=id_).id)
    recital = say(server, "<recite>", conversation={"id": id_})
    assert recital.output_text == "waiting|waiting|chat|chat|stays|stays|"
    assert server.sdk.conversations.items.list(id_).data[0].id == recital.output[0].id

    server.sdk.conversations.delete(id_)
    assert server.http.get(f"{PATH}/{first.id}").status_code == 404
    with pytest.raises(openai.NotFoundError):
        say(server, "a", conversation=id_)


def test_with_store_off_a_client_keeps_the_history_itself(scripted_server):
    first = say(scripted_server, "one", store=False)
    assert scripted_server.http.get(f"{PATH}/{first.id}").status_code == 404
    history = [*user("one"), *first.output, *user("<recite>")]
    assert say(scripted_server, history, store=False, instructions="I").output_text == "I|one|one|"


@pytest.mark.parametrize(("limit", "status"), [(None, "completed"), (2, "incomplete")])
def test_a_streams_events_come_in_order_and_add_up(scripted_server, limit, status):
    body = {
        "input": "red green blue",
        "stream": True,
        "max_output_tokens": limit,
        "top_logprobs": 2,
    }
    found = named_events(scripted_server.http.post(PATH, json=body))
    assert list(dict.fromkeys(event["type"].removeprefix("response.") for event in found)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", status),
    ]
    response = Response.model_validate(found[-1]["response"])
    assert "".join(event.get("delta", "") for event in found) == response.output_text
    assert response.output_text == ("red gre" if limit else "red green blue")
    assert (
        "".join(each.token for each in response.output[0].content[0].logprobs)
        == response.output_text
    )
    retrieved = scripted_server.sdk.responses.retrieve(response.id)
    assert (retrieved.status, retrieved.output[0].status) == (status, status)


def test_the_sdks_stream_helper(scripted_server):
    with scripted_server.sdk.responses.stream(model="", input="red blue") as stream:
        assert stream.get_final_response().output_text == "red blue"


def test_a_failure_after_the_200_is_an_event_that_the_sdk_raises(scripted_server):
    found = named_events(scripted_server.http.post(PATH, json={"input": "a<nan>", "stream": True}))
    assert [event["type"] for event in found[-2:]] == ["response.failed", "error"]
    assert scripted_server.http.get(f"{PATH}/{found[0]['response']['id']}").status_code == 404
    with pytest.raises(openai.APIError, match="NaN"):
        list(say(scripted_server, "a<nan>", stream=True))


def test_a_cached_answer_is_a_response_of_its_own(scripted_server):
    miss, hit = (scripted_server.http.post(PATH, json={"input": "twice"}) for _ in range(2))
    assert [miss.headers["x-cache"], hit.headers["x-cache"]] == ["MISS", "HIT"]
    assert hit.json()["id"] != miss.json()["id"]
    assert say(scripted_server, "<recite>", Response(**hit.json())).output_text == "twice|twice|"


def test_each_field_of_its_own_that_can_change_the_output_is_in_the_cache_key():
    changes = {
        "input": "other",
        "instructions": "other",
        "truncation": "auto",
        "max_output_tokens": 3,
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 1,
        "text": {"format": {"type": "json_object"}},
        "tools": [],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low"},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"a": 1},
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    history = {"conversation", "previous_response_id"}  # the messages that they bring are
    inert = {"store", "metadata"}
    own = ResponseBody.model_fields.keys() - GenerationBody.model_fields.keys()
    assert own == changes.keys() | history | inert

    def request(**fields):
        base = {"input": [{"role": "assistant", "content": "a"}], "tools": [{"name": "f"}]}
        body = ResponseBody(**base | fields)
        return body.translate(to_items(body.input, [])).request

    for name, value in changes.items():
        assert request(**{name: value}) != request()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"conversation": "a", "previous_response_id": "b"}, "conversation"),
        ({"previous_response_id": "b"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
    ],
)
def test_refusals_name_the_field(scripted_server, fields, param):
    response = scripted_server.http.post(PATH, json={"input": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
