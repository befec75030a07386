import pytest

from briskgate.errors import StartupError
from briskgate.outputs import Output, report_files


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def fill(output, name, then=lambda: None):
    with output.writing() as folder:
        (folder / name).touch()
        then()


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    out = tmp_path / "out"
    fill(Output(out, overwrite=False, is_folder=True), "a.safetensors")
    with pytest.raises(StartupError, match="add --overwrite"):
        Output(out, overwrite=False, is_folder=True)
    with pytest.raises(KeyboardInterrupt):
        fill(Output(out, overwrite=True, is_folder=True), "b.safetensors", interrupt)
    assert names(tmp_path) == ["out", "out/a.safetensors"]
    fill(Output(out, overwrite=True, is_folder=True), "b.safetensors")
    assert names(tmp_path) == ["out", "out/b.safetensors"]


def test_a_folder_that_holds_no_model_is_never_deleted(tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(StartupError, match="holds no model"):
        Output(tmp_path, overwrite=True, is_folder=True)
    with pytest.raises(StartupError, match="not a writable folder"):
        Output(tmp_path / "thesis.txt" / "out", overwrite=True, is_folder=True)


def test_what_appears_meanwhile_is_kept_and_so_is_the_result(tmp_path):
    output = Output(tmp_path / "out", overwrite=False)
    output.path.write_text("theirs")
    with pytest.raises(StartupError, match="The result is kept in"):
        output.write(b"ours")
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["ours", "theirs"]


def test_unnamed_reports_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bench.png").touch()
    assert list(map(str, report_files(None, "bench", overwrite=False))) == [
        "bench-2.json",
        "bench-2.png",
    ]
    with pytest.raises(StartupError, match=r"bench\.png exists"):
        report_files("bench.json", "bench", overwrite=False)
