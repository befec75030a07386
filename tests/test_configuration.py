import re

import pytest

from briskgate.configuration import configure
from briskgate.errors import StartupError
from briskgate.settings.environment import find_mistakes
from tests.support.server import ROOT

FILE = """\
version: 1
port: 9000
dtype: float16
max-queue: 5
redis_url:
models:
  - a/plain
  - model: ./local
    aliases: [gpt-4o, 3.5, "café"]
    adapter: ./lora
    dtype: bfloat16
    lazy: true
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **flags):
        (tmp_path / "briskgate.yaml").write_bytes(text.encode(encoding))
        return configure({"config": tmp_path / "briskgate.yaml", **flags})

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_any_editor_saves_it(read, tmp_path, encoding, newline):
    settings, (plain, local) = read(FILE.replace("\n", newline), encoding)
    assert (settings.port, settings.redis_url) == (9000, None)
    assert (plain.served_name, plain.dtype, plain.max_queue, plain.lazy) == (
        "a/plain",
        "float16",
        5,
        False,
    )
    assert (local.served_name, local.dtype, local.max_queue, local.lazy) == (
        "./local",
        "bfloat16",
        5,
        True,
    )
    assert (local.model, local.adapter) == (str(tmp_path / "local"), str(tmp_path / "lora"))
    assert local.aliases == ["gpt-4o", "3.5", "café"]


def test_flags_over_variables_over_the_file(read, monkeypatch):
    monkeypatch.setenv("BRISKGATE_PORT", "9001")
    monkeypatch.setenv("BRISKGATE_MAX_QUEUE", "6")
    settings, models = read(FILE, port="9002", dtype="float32")
    assert settings.port == 9002
    assert [(each.max_queue, each.dtype) for each in models] == [(6, "float32")] * 2


def test_the_model_flag_picks_from_the_file_or_adds_to_it(read):
    _, (local, new) = read(FILE, model=["./local", "b/new"])
    assert (local.dtype, new.model, new.dtype) == ("bfloat16", "b/new", "float16")


def test_a_dtype_in_model_kwargs_counts_as_explicit(read):
    _, (model,) = read("models: [{model: m, model_kwargs: {torch_dtype: float16, use_cache: no}}]")
    assert (model.dtype, model.model_kwargs) == ("float16", {"use_cache": False})


def test_a_file_can_ask_for_the_defaults(read):
    assert read("version: 1\n").models == configure({}).models


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prot: 1", "unknown key 'prot'. Did you mean port?"),
        (
            "models: [{model: m, quantisation: 4bit}]",
            "models[0] has the unknown key 'quantisation'. Did",
        ),
        ("models: [{model: m, port: 1}]", "belongs at the top level"),
        ("aliases: [a]", "belongs to an item of models"),
        (
            "models: [m, {model: n, dtype: fp16}]",
            "models[1].dtype is 'fp16': Input should be 'auto'",
        ),
        ("models: [{name: n}]", "models[0].model: Field required"),
        ("models: {model: m}", "should be a list"),
        ("model: m\nmodels: [n]", "both model and models"),
        ("models: [m, {model: n, aliases: [m]}]", "Two models are called m"),
        ("models: [{model: m, dtype: float32, model_kwargs: {dtype: float16}}]", "set twice"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("port: many", "briskgate.yaml: port is 'many'"),
        ("port: yes", "briskgate.yaml: port is True"),
        ("models:\n\t- m", "spaces, not tabs"),
        ("port=1", "should be a mapping"),
        ("api_key: ['a:k', 'b:k']", "Two tenants have the same key"),
        ("api_key: 'a/b:k'", "briskgate.yaml: api_key: a tenant's name"),
        ("api_key: ['team:']", "briskgate.yaml: api_key: a key is"),
        ("redis_prefix: 'a*'", "redis_prefix is 'a*'"),
        (
            "models: [{model: m, model_kwargs: {token: t}}]",
            "models[0]: model_kwargs cannot have token",
        ),
        ("quantization: off", "use none"),
        ("port: 1\n---\nport: 2", "expected a single document"),
        ("models: [{model: m, fallback: m}]", "is not another served model"),
        ("requests_per_minute: 0", "a limit is a whole number"),
        *((nothing, "sets nothing") for nothing in ("", "\n", "# api_key: k\n", "{}", "models:")),
        *((f"port: 1\n{empty}", "open to all") for empty in ("api_key:", "admin_key_file: []")),
        ("early_stop: {regex: '('}", "early_stop.regex is '('"),
        ("models: [{model: m, upstreams: ['http://u:pw@h']}]", "upstreams.url: a URL looks like"),
        (
            "models: [{model: m, upstreams: [{url: 'http://h', api_key: k}]}]",
            "upstreams.api_key: Extra",
        ),
        ("models: [{model: m, adapter: a, upstreams: ['http://h']}]", "takes no adapter"),
        ("api_key: ['shop:${UNSET}']", "api_key needs the variable UNSET"),
        ("api_key: '${A:-b}'", "write a variable as ${NAME}"),
        ("api_key_file: absent", "absent: No such file"),
        ("tenant_models: 'default:other'", "names other, which is not a served model"),
        ("models: [{model: m, price: {in: 1}}]", "price.in"),
        ("version: 2", "has version 2"),
        ("admin_key: yes", "admin_key: YAML reads this as true or false"),
        ("data_dir: ~no-such-user/data", "the home of an unknown user"),
        ("host: !!python/name:os.system", "line 1"),
    ],
)
def test_mistakes_are_named(read, text, words):
    with pytest.raises(StartupError, match=re.escape(words)):
        read(text)


def test_digits_are_not_read_as_octal_or_in_base_60(read):
    settings = read("api_key: [42:50, 0123]\nrequests_per_minute: 42:50\nmax_queue: 010").settings
    assert [key.get_secret_value() for key in settings.api_key] == ["42:50", "0123"]
    assert (settings.requests_per_minute, settings.max_queue) == (["42:50"], 10)


def test_the_example_in_the_docs_is_valid(read):
    (example,) = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/settings.md").read_text(), re.DOTALL
    )
    assert len(read(example).models) == 3


def test_variables_are_expanded_in_secrets_and_addresses_but_not_in_prompts(read, monkeypatch):
    monkeypatch.setenv("KEY", "a$1 \n")
    monkeypatch.setenv("HOST", "example.com")
    settings, (model,) = read("""
        api_key: ["shop:${KEY}", "$${KEY}"]
        redis_url: redis://${HOST}
        system_prompt: Say ${KEY}
        models: [{model: m, upstreams: [{url: "http://${HOST}", headers: {api-key: "${KEY}"}}]}]
    """)
    assert [key.get_secret_value() for key in settings.api_key] == ["shop:a$1", "${KEY}"]
    assert settings.redis_url.get_secret_value() == "redis://example.com"
    assert model.upstreams[0].url == "http://example.com/v1"
    assert model.upstreams[0].headers["api-key"].get_secret_value() == "a$1"
    assert model.system_prompt == "Say ${KEY}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_as_any_editor_saves_it(read, tmp_path, encoding):
    (tmp_path / "keys").write_bytes("# Ours\r\nshop:one \r\n\r\ntwo\r\n".encode(encoding))
    settings, _ = read("api_key_file: keys")
    assert [key.get_secret_value() for key in settings.api_key] == ["shop:one", "two"]
    (tmp_path / "keys").write_bytes("one\nmy secret\n".encode(encoding))
    with pytest.raises(StartupError, match=r"keys, line 2: a key is printable ASCII[^y]*y and w"):
        read("api_key_file: keys")


@pytest.mark.parametrize("cut", ["ops", "ops:sk-", "shop:one\ncustomer-support-team"])
def test_a_key_file_that_may_be_cut_short_is_refused(read, tmp_path, cut):
    (tmp_path / "keys").write_text(cut)
    with pytest.raises(StartupError, match="may have been cut short"):
        read("admin_key_file: keys")
    (tmp_path / "keys").write_text(f"{cut}:sk-0123456789abcdef")  # as `kubectl` writes it
    assert read("admin_key_file: keys").settings.admin_key


def test_variables_with_no_effect_are_named_but_not_those_of_kubernetes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("\ufeffBRISKGATE_LAZY=1\r\n# BRISKGATE_HOST=x\nOTHER=1\n")
    (tmp_path / "c.yaml").write_text("api_key: ${BRISKGATE_SHOP_KEY}")
    for name in ("API_KEYS", "SHOP_KEY", "SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_80_TCP_ADDR"):
        monkeypatch.setenv(f"BRISKGATE_{name}", "secret")
    for name in ("PORT", "REDIS_PORT"):
        monkeypatch.setenv(f"BRISKGATE_{name}", "tcp://10.0.0.1:80")
    misspelt, unread = find_mistakes(tmp_path / "c.yaml")
    assert re.fullmatch(r"BRISKGATE_API_KEYS .* Did you mean BRISKGATE_API_KEY\?", misspelt)
    assert unread.startswith(".env sets BRISKGATE_LAZY, but")
    assert configure({}).settings.port == 8000
