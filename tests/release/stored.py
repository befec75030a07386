"""What recording a release's stored files and testing them have in common."""

from pathlib import Path

from tests.support.server import bearer

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/config.yaml"))
TUNING = ("--data", "chats.csv", "--learning-rate", 0.01, "--rank", 2, "--split", 0.2)
TUNING_DATA = "prompt,response\n" + "".join(f"{n} cat,mew\n{n} dog,woof\n" for n in range(20))
CONFIG = """\
version: 1
api-key: ["shop:k"]
requests_per_minute: ["shop:600"]
response_cache_mb: 16
kv_cache_mb: 8
early_stop: {repetition: true}
models:
  - model: ./base
    name: tuned
    adapter: ./tuned
    aliases: [gpt-4o-mini]
    fallback: pruned
  - model: ./pruned
    name: pruned
    quantization: 8bit
    system_prompt: Be brief.
    lazy: true
  - model: large
    fallback: tuned
    max_context: 4096
    upstreams:
      - url: http://127.0.0.1:1
        model: theirs
"""


def describe_configuration(configuration, *, exclude_unset=False):
    """The settings and each model's, with folders relative to the current one."""

    def describe(section):
        given = section.model_dump(mode="json", exclude_unset=exclude_unset, exclude={"cache_dir"})
        for name in ("model", "adapter"):
            if isinstance(given.get(name), str):
                given[name] = given[name].removeprefix(f"{Path.cwd()}/")
        return given

    return list(map(describe, [configuration.settings, *configuration.models]))


def first_logprobs(server):
    """Of the likeliest first tokens of a reply, for each model that the release made."""
    found = {}
    for model in ("tuned", "pruned"):
        fields = {"min_tokens": 1, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        reply = server.chat("7 cat", bearer("k"), model=model, **fields).raise_for_status().json()
        assert reply["model"] == model
        (entry,) = reply["choices"][0]["logprobs"]["content"]
        found[model] = {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
    return found
