"""The manual: its generated tables, its links, and the tutorial's code."""

import re
from unittest.mock import Mock

import pytest

from briskgate.configuration import configure, flag
from briskgate.settings import Settings
from scripts import settings_tables
from tests.support.compose import compose_config
from tests.support.real_model import require_default_model
from tests.support.server import ROOT, bearer

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
KEY = "sk-tutorial"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"\(.*?\)|[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def links(page):
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_the_settings_tables_are_current_and_complete():
    page = settings_tables.PATH.read_text()
    assert page == settings_tables.render(), "run make docs"
    listed = re.findall(r"^\| `(--[a-z0-9-]+)`", page, re.MULTILINE)
    assert sorted(listed) == sorted(map(flag, Settings.model_fields))


def test_every_link_leads_somewhere():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@pytest.mark.parametrize("page", ["operations.md", "recipes.md", "tutorial.md", "upstreams.md"])
def test_the_first_config_of_a_page_is_valid(page, tmp_path, monkeypatch):
    for name in ("SHOP_KEY", "OPENAI_API_KEY", "EXAMPLE_API_KEY"):
        monkeypatch.setenv(name, KEY)
    text = blocks(page, "yaml")[0]
    (tmp_path / "briskgate.yaml").write_text(text)
    _, models = configure({"config": tmp_path / "briskgate.yaml"})
    assert len(models) == len(re.findall(r"^  - ", text, re.MULTILINE))


def test_the_tutorials_override_gives_the_gateway_its_config_and_key(tmp_path):
    override = tmp_path / "docker-compose.override.yml"
    override.write_text(blocks("tutorial.md", "yaml")[1])
    gateway = compose_config(override, folder=tmp_path, env={"SHOP_KEY": KEY})["services"][
        "gateway"
    ]
    mounts = {each["target"]: each["source"] for each in gateway["volumes"]}
    assert mounts[gateway["environment"]["BRISKGATE_CONFIG"]] == str(tmp_path / "briskgate.yaml")
    assert gateway["environment"]["SHOP_KEY"] == KEY


def test_the_tutorials_bot_runs(serve, tmp_path, monkeypatch, capsys):
    """On the small model, which must be told when to call the tool."""
    config = blocks("tutorial.md", "yaml")[0]
    small = config.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", require_default_model())
    assert small != config
    (tmp_path / "briskgate.yaml").write_text(small)
    monkeypatch.setenv("SHOP_KEY", KEY)
    server = serve("--config", tmp_path / "briskgate.yaml")
    code = "\n".join(blocks("tutorial.md", "python")).replace("http://127.0.0.1:8000", server.url)
    bot = {}
    exec(code, bot)
    with bot["client"]:
        assert len(capsys.readouterr().out.split()) > 5
        assert "30 days" in bot["find_article"]("How long do I have to send something back?")
        assert "password" in bot["find_article"]("I cannot log in")
        tool = bot["order_status"] = Mock(wraps=bot["order_status"])
        assert bot["answer"]("Where is order 1042?", tool_choice="required")
        tool.assert_any_call(number=1042)
    assert server.chat("hi").status_code == 401
    assert server.http.get("/status", headers=bearer(KEY)).json()["workers"][0]["draft"]
    assert '"tenant":"shop"' in server.http.get("/v1/usage", headers=bearer(KEY)).text
