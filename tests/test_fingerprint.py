"""What changes a model's fingerprint, and so empties its caches."""

import shutil

from briskgate import hashing
from briskgate.gateway.prompt.encoder import TEXT_CODE
from briskgate.hashing import PACKAGE, package_digest


def test_only_code_of_the_text_pipeline_changes_it(tmp_path, monkeypatch):
    def after_adding(name, text):
        with (tmp_path / name).open("a") as file:
            file.write(text)
        return package_digest(*TEXT_CODE)

    before = package_digest(*TEXT_CODE)
    shutil.copytree(PACKAGE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(hashing, "PACKAGE", tmp_path)
    assert after_adding("api/app.py", "MORE = 1\n") == before
    assert after_adding("gateway/output/choice.py", "MORE = 1\n") != before
