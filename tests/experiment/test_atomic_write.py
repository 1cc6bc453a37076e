"""Replacing files: their modes, syncing, and what killed writers leave."""

import errno
import os
import shutil
import stat

import pytest

from nni_compress.support import files
from nni_compress.support.files import atomic_write, write_text


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o775])
def test_an_overwritten_file_keeps_its_mode(tmp_path, mode):
    write_text(path := tmp_path / "a", "old")
    (other := tmp_path / "b").write_text("new")
    assert path.stat().st_mode == other.stat().st_mode
    path.chmod(mode)
    with atomic_write(path) as temporary:
        assert temporary.stat().st_mode & 0o077 == 0
        other.replace(temporary)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_the_file_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "a", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    write_text(path, "new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_leftovers_go_but_a_live_writer_and_other_files_stay(tmp_path):
    live, killed = tmp_path / "live", tmp_path / "killed"
    with atomic_write(live / "a.pt") as temporary:
        temporary.write_text("a")
        shutil.copytree(live, killed)  # the same files, but nobody holds their lock
        (killed / ".0123456789ab.partial").touch()
        (killed / ".notes.partial").touch()
        for folder in (live, killed, live):
            write_text(folder / "b", "b")
    assert {path.name: path.read_text() for path in live.iterdir()} == {"a.pt": "a", "b": "b"}
    assert {path.name for path in killed.iterdir()} == {".notes.partial", "b"}


def test_without_locks_files_are_written_and_nothing_is_cleared(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(files.FileLock, "acquire", refuse)
    with atomic_write(tmp_path / "a"):
        write_text(tmp_path / "b", "b")
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b"}
