import pytest

from nni_compress.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and returns its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TQDM_DISABLE", "1")  # a slow machine would print lines of progress

    def run(*args):
        code = main([str(arg) for arg in args])
        return code, *capsys.readouterr()

    return run
