"""What changes a model's fingerprint, and so empties its caches."""

import ast
import shutil

from briskgate import hashing
from briskgate.gateway.prompt.encoder import TEXT_CODE
from briskgate.hashing import PACKAGE, bare_code, package_digest


def test_bare_code_keeps_every_string_and_statement_of_the_package():
    for file in PACKAGE.rglob("*.py"):
        source = file.read_text()
        bare = bare_code(source)
        lines = source.encode().splitlines()
        for node in ast.walk(ast.parse(source)):
            if (
                isinstance(node, ast.Assign | ast.Return | ast.Call)
                and node.lineno == node.end_lineno
            ):
                line = lines[node.lineno - 1]
                assert line[node.col_offset : node.end_col_offset].decode() in bare, file


def test_bare_code_drops_only_prose():
    code = 'def f():\n    return "a # b", """\n\n# c\n"""'
    prose = code.replace(":", ':  # Two.\n    """It\'s "three"."""\n')
    prose = f'"""Top."""\n\n# One.\n{prose}  # Four.\n'
    assert bare_code(prose) == bare_code(code) == code


def test_only_code_of_the_text_pipeline_changes_it(tmp_path, monkeypatch):
    def after_adding(name, text):
        with (tmp_path / name).open("a") as file:
            file.write(text)
        return package_digest(*TEXT_CODE)

    before = package_digest(*TEXT_CODE)
    shutil.copytree(PACKAGE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(hashing, "PACKAGE", tmp_path)
    assert after_adding("api/app.py", "MORE = 1\n") == before
    assert after_adding("gateway/output/choice.py", "# A comment.\n") == before
    assert after_adding("gateway/output/choice.py", "MORE = 1\n") != before
