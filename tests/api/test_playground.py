"""The page, in headless Chromium."""

import json
import re
import threading
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.programs import nginx
from tests.api.test_thinking import TEMPLATE
from tests.support.fake_upstream import FakeUpstream, after, chunk, event
from tests.support.programs import require_program
from tests.support.scripted import write_model
from tests.support.server import bearer
from tests.support.waiting import eventually

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
NAMES = "--host-resolver-rules=MAP *.example 127.0.0.1"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = require_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*QUIET, NAMES])
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))

    def visit(server, width=1280, prefills=False):
        page.on("request", lambda r: r.url.startswith(server.url) or problems.append(r.url))
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(server.url)
        if not prefills:
            stop_prefills(page)
        return page

    yield visit
    page.close()
    assert problems == []


def stop_prefills(page):
    """Whether one is sent depends on how long this process takes between typing and Enter."""
    page.locator("[name=prefill]").evaluate("box => box.checked = false")  # it may be out of view


def send(page, message):
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")


def ask(page, message):
    """The reply's text and figures."""
    count = page.locator("article dl").count()
    send(page, message)
    expect(page.locator("article dl")).to_have_count(count + 1)
    reply = page.locator("article").last
    names, values = (reply.locator(tag).all_text_contents() for tag in ("dt", "dd"))
    return reply.locator(".text").text_content(), dict(zip(names, values, strict=True))


def test_a_chat_with_its_figures(visit, replica):
    page = visit(replica())
    page.get_by_label("System prompt").fill("S")
    said, figures = ask(page, "Hello there")
    assert (said, figures["cache"], figures["stop"]) == ("Hello there", "MISS", "end_token")
    assert re.fullmatch(r"\d+ ms", figures["first token"])
    assert re.fullmatch(r"\d+ of 17", figures["reused"])
    assert figures["tokens/s"].isdigit()
    assert ask(page, "<recite>")[0] == "S|Hello there|Hello there|"
    page.get_by_role("button", name="New chat").click()
    assert ask(page, "Hello there")[1]["cache"] == "HIT"


def test_it_waits_while_an_upstream_thinks(visit, serve, tmp_path):
    with closing(FakeUpstream()) as upstream:
        config = tmp_path / "slow.yaml"
        config.write_text(f"models: [{{model: slow, upstreams: ['{upstream.url}']}}]")
        page = visit(serve("--config", config))
        upstream.cues = [(200, {}, after(1.5))]
        assert ask(page, "Hello")[0] == "late"


def test_text_is_never_html(visit, scripted_server):
    page, markup = visit(scripted_server), "<img src=x onerror=alert(1)><b>bold</b> &amp;"
    assert ask(page, markup)[0] == markup
    assert page.locator("#log img, #log b").count() == 0


def test_markdown_with_code_to_copy_and_nothing_that_loads_or_runs(visit, scripted_server):
    page = visit(scripted_server)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    lines = [
        "# Title",
        "1. **One** of snake_case_names, 2 * 3 * 4",
        "   - *inner* `<b>`",
        "2. Two",
        "",
    ]
    lines += ["```python", "if a < b:", "    **x**", "```", "| h |", "|---|", "| c |", ""]
    lines += ["![a](http://127.0.0.1:1/a.png) [b](javascript:alert(1)) <script>alert(1)</script>"]
    ask(page, "\n".join(lines))
    reply = page.locator("article .text")
    for selector, texts in {
        "h2": ["Title"],
        "ol > li > p": ["One of snake_case_names, 2 * 3 * 4", "Two"],
        "strong, ol ul em, li code": ["One", "inner", "<b>"],
        "th, td": ["h", "c"],
        "a, img, script, b": ["a"],
    }.items():
        assert reply.locator(selector).all_text_contents() == texts
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    **x**"


def test_a_message_outlives_its_server_and_the_chat_a_reload(visit, replica):
    server = replica()
    page = visit(server)
    page.get_by_label("System prompt").fill("S")
    ask(page, "One")
    server.close()
    send(page, "<recite>")
    expect(page.locator(".failure").last).to_contain_text("server cannot be reached")
    expect(page.get_by_role("alert")).to_contain_text("keeps trying")
    replica("--port", server.port)
    expect(page.get_by_role("alert")).to_be_empty()
    page.reload()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("article .text")).to_have_text(["One", "S|One|One|"])


def test_a_double_click_sends_once_the_view_follows_and_esc_stops(visit, serve_scripted):
    server = serve_scripted(step_seconds=0.01)
    page = visit(server, width=360)
    log = page.locator("#log")
    to_end = "log => log.scrollHeight - log.scrollTop - log.clientHeight"
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("When it repeats").uncheck()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Message").fill("\n\n".join(map(str, range(110))))
    page.get_by_role("button", name="Send").dblclick()
    reply = page.locator("article .text")
    expect(reply).to_contain_text("1920")
    assert log.evaluate(to_end) < 2
    log.evaluate("log => { log.scrollTop -= 30 }")
    top = log.evaluate("log => log.scrollTop")
    expect(reply).to_contain_text("3940")
    assert log.evaluate("log => log.scrollTop") == top

    page.keyboard.press("Tab")
    page.keyboard.press("Escape")
    expect(page.locator("article dl")).to_contain_text("by you")
    expect(page.get_by_label("Message")).to_be_focused()
    assert page.locator(".user").count() == 1


def test_thoughts_drafts_and_a_semantic_hit_are_shown(visit, serve, tmp_path):
    model = write_model(tmp_path, runner="cpu", thinks=True, chat_template=TEMPLATE)
    page = visit(serve("--model", model, "--cache-matching", "semantic", scripted=True))
    said, figures = ask(page, "<t>Hm</t>The quick brown fox jumps over the lazy dog")
    assert (said, figures["model"]) == ("The quick brown fox jumps over the lazy dog", str(model))
    assert re.fullmatch(r"[1-9]\d* of \d+ tokens", figures["from drafts"])
    expect(page.locator(".thought")).to_be_hidden()
    page.locator("summary").click()
    expect(page.locator(".thought")).to_have_text("Hm")
    for question in ("How do I reset my password?", "how can i reset my password"):
        page.get_by_role("button", name="New chat").click()
        said, figures = ask(page, question)
    assert (figures["cache"], float(figures["similarity"]) > 0.9) == ("semantic HIT", True)


def test_early_stop_controls_and_a_refusal_that_gives_the_message_back(visit, scripted_server):
    page = visit(scripted_server)
    page.get_by_label("Regex").fill("(<i>")
    send(page, "One. Two. Three.")
    expect(page.get_by_role("alert")).to_contain_text("missing ): (<i>")
    expect(page.get_by_label("Message")).to_have_value("One. Two. Three.")
    page.get_by_label("Regex").fill("Tw")
    assert ask(page, "One. Two. Three.")[0] == "One. Tw"
    page.get_by_label("Sentences").fill("1")
    assert ask(page, "One. Two. Three.")[0] == "One."
    page.get_by_label("Sentences").fill("")
    assert ask(page, "on and " * 35)[1]["stop"] == "repetition"


def test_prefill_stop_and_deadline(visit, serve_scripted):
    server = serve_scripted(step_seconds=0.05)
    page = visit(server, prefills=True)
    with page.expect_response("**/v1/prefill"):
        page.get_by_label("Message").fill("abcdefghij" * 15)
    stop_prefills(page)
    send(page, "abcdefghij" * 15 + "!")
    expect(page.locator("article .text")).to_contain_text("abc")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("article dl")).to_contain_text("by you")
    eventually(lambda: server.metric("requests_total", outcome="cancelled"))
    assert server.metric("prompt_tokens_total", source="worker") == 151

    page.get_by_label("Deadline").fill("3000")
    assert ask(page, "x" * 200)[1]["stop"] == "deadline"


def test_a_key_and_a_choice_of_model_on_a_phone(visit, replica, tmp_path):
    server = replica("--model", write_model(tmp_path), "--api-key", "sk-1")
    page = visit(server, width=360)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("sk-1")
    assert ask(page, "At once")[0] == "At once"
    expect(page.get_by_role("status")).to_have_text("Key accepted")
    page.get_by_role("combobox", name="Model").select_option(str(tmp_path))
    page.get_by_label("API key").fill("wrong")
    expect(page.get_by_role("status")).to_have_text("Key not accepted")
    page.get_by_label("API key").fill("sk-1")
    page.get_by_role("button", name="Settings").click()
    said, figures = ask(page, "w" * 200)
    assert (said[:3], figures["model"]) == ("www", str(tmp_path))
    assert server.metric("requests_total", model=str(tmp_path)) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#log").evaluate("log => log.scrollWidth") == 360


def test_a_page_on_another_origin_is_let_in_only_if_it_is_listed(browser, replica, scripted_server):
    page = browser.new_page()
    page.goto(f"{scripted_server.url}/health")
    script = """async ([url, headers]) => {
        const body = JSON.stringify({messages: [{role: "user", content: "hi"}]});
        const reply = await fetch(url, {method: "POST", headers, body}).catch(() => null);
        return reply && [reply.status, reply.headers.get("X-Cache")];
    }"""

    def call(server, key):
        return page.evaluate(script, [f"{server.url}/v1/chat/completions", bearer(key)])

    listed = replica("--cors-origin", f"{scripted_server.url}/", "--api-key", "k")
    assert [call(listed, "k"), call(listed, "wrong")] == [[200, "MISS"], [401, None]]
    assert call(replica("--cors-origin", "https://chat.example.com"), "k") is None
    page.close()


def test_without_keys_another_site_can_neither_post_nor_rebind(browser, scripted_server, replica):
    server = replica()
    page = browser.new_page()
    page.goto(f"{scripted_server.url}/health")
    body = '{"conversation": "c", "messages": [{"role": "user", "content": "hi"}]}'
    script = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => 0)"
    page.evaluate(script, [f"{server.url}/v1/chat/completions", body])
    assert server.metric("request_errors_total", status="403") == 1
    assert server.http.get("/v1/conversations/c").status_code == 404

    assert page.goto(f"http://rebound.example:{server.port}/v1/models").status == 403
    page.close()


def test_the_playground_works_behind_a_default_nginx(browser, scripted_server):
    program = require_program("nginx", "/usr/sbin/nginx")
    page = browser.new_page()
    with nginx([scripted_server.port], options="", program=program) as port:
        page.goto(f"http://chat.example:{port}/")
        assert ask(page, "Through a proxy")[0] == "Through a proxy"
    page.close()


def copied(page, button):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button.click(delay=200)
    expect(button).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_code_and_arithmetic_are_shown_as_they_were_meant(visit, scripted_server):
    page = visit(scripted_server)
    page.get_by_label("When it repeats").uncheck()
    reply = page.locator("article .text")

    def show(text):
        page.get_by_role("button", name="New chat").click()
        return ask(page, text)[0]

    plain = (
        "2**3 + 4**2, (1+2)*(3+4) or (5)*(6), count(*) > count(*), __init__, a*b*c, /* x */ *.py"
    )
    more = r"'a'*3 + 'b'*'c', α*β + γ*δ, char **argv; void* x, C:\me\.ssh, \\host, \(x\), **/*.py"
    assert [show(plain), show(more)] == [plain, more]
    show('**.env**, **src/**, "*quoted*" and **Step:**Go')
    assert reply.locator("strong, em").all_text_contents() == [".env", "src/", "quoted", "Step:"]
    show("**Bold:** (*it*), 中**文**字, main.py and https://a.example/x_y_z.")
    assert reply.locator("strong, em").all_text_contents() == ["Bold:", "it", "文"]
    assert reply.locator("a").all_text_contents() == ["https://a.example/x_y_z"]
    show("1. One\n\nText\n\n2. Two\n5. Five")
    assert reply.locator("li").evaluate_all(
        "all => all.map(li => li.value || li.parentNode.start)"
    ) == [1, 2, 5]

    code = "if a:\n\tb()\n\n  *c*"
    for before, indent, fence in [
        ("Try:\n", "    ", "```"),
        ("1. Run:\n", "   ", "```"),
        ("- a\n  - b\n\n", " " * 9, "~~~"),
    ]:
        lines = [f"{fence}py", *code.split("\n"), fence]
        show(before + "\n".join(indent + line for line in lines) + "\n\nEnd")
        assert copied(page, reply.get_by_role("button")) == code
    for text, wanted in {
        "1. Run:\n   ```\nif x:\n    y\n   ```\n2. Go": "if x:\n    y",
        "- a\n  ```go\n\tf()\n\t\tg()\n  ```": "\tf()\n\t\tg()",
        "1.\t```sh\n\tls\n\t```": "ls",
        "````md\n```py\nx\n```\n````": "```py\nx\n```",
    }.items():
        show(text)
        assert copied(page, reply.get_by_role("button")) == wanted

    script = "#!/bin/sh\n# Clean up\n  rm *.o \\*"
    show(script)
    page.get_by_role("button", name="As written").click()
    assert copied(page, page.locator(".written button")) == script


def test_the_prompt_of_an_earlier_turn_and_targets_for_a_finger(visit, scripted_server):
    page = visit(scripted_server)
    page.get_by_label("System prompt").fill("First rules")
    ask(page, "One")
    _, figures = ask(page, "```\nTwo\n```")
    page.get_by_label("System prompt").fill("Other rules")
    ask(page, "Three")
    page.get_by_role("button", name="Prompt").nth(1).click()
    expect(page.locator(".prompt code")).to_have_text(
        re.compile("First rules.*One.*One.*Two", re.S)
    )
    expect(page.locator(".prompt code")).not_to_contain_text("Three")
    tokens = figures["reused"].split()[-1]
    expect(page.locator(".prompt figcaption")).to_contain_text(f"{tokens} tokens")
    targets = page.locator("button, select, textarea, .check, input:not([type=checkbox])")
    boxes = [box for each in targets.all() if (box := each.bounding_box())]
    assert min(min(box["width"], box["height"]) for box in boxes) >= 44


def test_a_stop_a_copy_and_a_reload_in_the_middle_of_a_reply(visit, front, fake):
    upstream = fake()
    may_end = threading.Event()

    def code():
        yield event(chunk("```\n"))
        for number in range(3000):
            yield event(chunk(f"{number} "))
            if may_end.wait(0.02):
                return

    page = visit(front(upstream.url))
    page.get_by_label("When it repeats").uncheck()
    counting = [{"role": "user", "content": "Count"}]
    upstream.cues = [(200, {}, after(20))]
    upstream.rule = lambda body: body["messages"] == counting and (200, {}, code())
    send(page, "Never mind")
    eventually(lambda: upstream.requests)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("article dl")).to_contain_text("by you")
    send(page, "Count")
    expect(page.locator("article code")).to_contain_text("0 1 2")
    assert copied(page, page.locator("figure button")).startswith("0 1 2")
    page.reload()
    may_end.set()
    expect(page.locator(".failure").last).to_contain_text("interrupted")


def test_a_notice_stays_and_a_model_that_has_gone_is_not_replaced(visit, serve, fake, tmp_path):
    upstream = fake()
    config = tmp_path / "models.yaml"

    def offer(*names):
        models = [{"model": name, "upstreams": [upstream.url]} for name in names]
        config.write_text(json.dumps({"models": models}) + "\n")

    def regain_focus():
        with page.expect_response("**/v1/models"):
            page.evaluate("dispatchEvent(new Event('focus'))")

    offer("first", "second")
    server = serve("--config", config)
    page = visit(server)
    page.get_by_label("Regex").fill("(")
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("missing )")
    page.get_by_label("Regex").fill("")
    offer("second")
    eventually(lambda: "first" not in server.http.get("/v1/models").text)
    regain_focus()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"missing \).*first is no longer"))
    send(page, "Hello")
    expect(page.locator(".failure").last).to_contain_text("first")
    assert not upstream.requests
    page.get_by_role("combobox", name="Model").select_option("second")
    assert ask(page, "Hello")[1]["model"] == "second"
    expect(page.get_by_role("alert")).to_be_empty()
