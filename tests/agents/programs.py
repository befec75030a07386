"""The real agents, with an empty home, their telemetry off, and only an address and a key set."""

import json
import os
import signal
import subprocess

from tests.support.waiting import eventually

KEY = "sk-agents"
# What the pinned releases ask for, which a gateway takes as aliases.
MODEL_NAMES = ["claude-opus-5-6", "gpt-5.5", "gpt-6.3-astra"]
QUIET_CODEX = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
approval_policy = "never"
sandbox_mode = "workspace-write"
"""


class Program:
    def __init__(self, home, project):
        self._project = project
        self._env = {"HOME": str(home), "PATH": os.environ["PATH"]}

    def ask(self, prompt, *, resumes=False, flags=()):
        """Returns its last words."""
        with self._start(prompt, resumes, flags) as process:
            printed, log = process.communicate(timeout=180)
        assert process.returncode == 0, printed + log
        return printed.strip()

    def interrupt(self, prompt):
        """As by Ctrl-C, while a command of its runs."""
        with self._start(prompt, resumes=True) as process:
            eventually(
                lambda: (self._project / "started").exists() or process.poll() is not None, 120
            )
            assert process.poll() is None, process.communicate()
            os.killpg(process.pid, signal.SIGINT)
            process.communicate(timeout=60)

    def _start(self, prompt, resumes, flags=()):
        return subprocess.Popen(
            [*self._command(resumes), *flags, prompt],
            cwd=self._project,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )


class ClaudeCode(Program):
    def __init__(self, home, project, url):
        super().__init__(home, project)
        self._env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
        quiet = (
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
            "DISABLE_TELEMETRY",
            "DISABLE_AUTOUPDATER",
        )
        self._env |= dict.fromkeys(quiet, "1")

    def compact_and_ask(self, prompt):
        self.ask("/compact", resumes=True)
        return self.ask(prompt, resumes=True)

    def _command(self, resumes):
        return ["claude", "--allowedTools=Read,Edit,Bash", "-p", *["--continue"] * resumes]


class Codex(Program):
    """With its own default model, and its own provider at another address."""

    def __init__(self, home, project, url):
        super().__init__(home, project)
        self._env["CODEX_API_KEY"] = KEY
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(
            QUIET_CODEX + self._settings(json.dumps(f"{url}/v1"))
        )

    def compact_and_ask(self, prompt):
        return self.ask(prompt, resumes=True, flags=["-c", "model_auto_compact_token_limit=50"])

    def _settings(self, url):
        return f"openai_base_url = {url}\n"

    def _command(self, resumes):
        return ["codex", "exec", *["resume", "--last"] * resumes, "--skip-git-repo-check"]


class CodexWithProvider(Codex):
    def _settings(self, url):
        provider = f'{{name = "Briskgate", base_url = {url}, env_key = "CODEX_API_KEY"}}'
        chosen = 'model = "gpt-5.5"\nmodel_provider = "briskgate"\n'
        return f"{chosen}model_providers.briskgate = {provider}\n"


PROGRAMS = {"claude": ClaudeCode, "codex": Codex, "codex-5.5": CodexWithProvider}
