"""A small coding task, as a model would carry it out. Each reply follows from the last cue in the
chat, so a scripted upstream and a scripted local model can both play it."""

import functools
import json
import re

import tokenizers

from tests.support.providers.base import Plan

CUE = re.compile(
    r"(?:Task|Step) (\w+)!|(Respond with TEXT ONLY|CHECKPOINT COMPACTION|replaced by your summary)"
)
PATCH = "*** Begin Patch\n*** Update File: a.txt\n@@\n-hello\n+goodbye\n*** End Patch\n"
SUMMARY = "<summary>The greeting was changed.</summary>"


def _claude(folder):
    edit = {"file_path": f"{folder}/a.txt", "old_string": "hello", "new_string": "goodbye"}
    return {
        "run": lambda command: ("Bash", {"command": command}),
        "read": ("Read", {"file_path": f"{folder}/a.txt"}),
        "edit": ("Edit", edit),
        "search": ("ToolSearch", {"query": "select:CronList"}),
        "found": ("CronList", {}),
    }


def _codex(folder):
    return {
        "run": lambda command: ("exec_command", {"cmd": command}),
        "read": ("exec_command", {"cmd": "cat a.txt"}),
        "edit": ("apply_patch", {"input": PATCH}),
        "search": ("tool_search", {"query": "get goal"}),
        "found": ("goals__get_goal", {}),
    }


def _codex_with_code(folder):
    """Its newest models call every tool from JavaScript."""

    def script(tool, argument):
        return "functions__exec", {"input": f"text(await tools.{tool}({json.dumps(argument)}))"}

    return {
        "run": lambda command: script("exec_command", {"cmd": command}),
        "read": script("exec_command", {"cmd": "cat a.txt"}),
        "edit": script("apply_patch", PATCH),
        "search": ("functions__exec", {"input": "text(ALL_TOOLS.length)"}),
        "found": script("exec_command", {"cmd": "true"}),
    }


CALLS = {"claude": _claude, "codex-5.5": _codex, "codex": _codex_with_code}


def next_reply(program, folder, chat):
    calls = CALLS[program](folder)
    cue, is_compaction = ([("", ""), *CUE.findall(chat)])[-1]
    if is_compaction:
        return Plan(SUMMARY)
    step, made = {
        "begin": ("read", [calls["read"], calls["run"]("cat b.txt")]),
        "read": ("edit", [calls["edit"]]),
        "edit": ("search", [calls["search"]]),
        "search": ("found", [calls["found"]]),
        "found": ("run", [calls["run"]("cat a.txt b.txt > c.txt")]),
        "wait": ("waiting", [calls["run"]("touch started; sleep 20")]),
    }.get(cue, (f"after_{cue}", []))
    return Plan(f"Step {step}!", f"Now for {step}.", made)


class Coder:
    """For scripted.py: plays the task in Qwen3.5's syntax."""

    def __init__(self, folder, task):
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._start = self._tokenizer.token_to_id("<|im_start|>")
        self._opening = len(self._tokenizer.encode("<|im_start|>assistant\n<think>\n").ids)
        self._task = task
        self._reply_to = functools.lru_cache(4)(self._reply)

    def next_token(self, tokens):
        if self._start not in tokens:  # as when a worker warms up
            return 0
        start = len(tokens) - 1 - tokens[::-1].index(self._start)
        reply = self._reply_to(tuple(tokens[:start]))
        return reply[max(0, min(len(tokens) - start - self._opening, len(reply) - 1))]

    def _reply(self, prompt):
        plan = next_reply(*self._task, self._tokenizer.decode(prompt))
        calls = "\n".join(
            f"<tool_call>\n<function={name}>\n"
            + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in given.items())
            + "</function>\n</tool_call>"
            for name, given in plan.calls
        )
        text = f"{plan.text}\n\n{calls}".strip()
        return self._tokenizer.encode(f"{plan.thought or 'So.'}\n</think>\n\n{text}<|im_end|>").ids
