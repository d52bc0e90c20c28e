"""`AtomicWriter` replaces all of its targets or none, and leaves no temporary files."""

import errno
import os

import pytest

from xpmeans._utils.atomic_write import AtomicWriter


def read_directory(directory):
    """Return the content of each file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_files(paths, content, **options):
    """Write `content` to all `paths` with one `AtomicWriter`."""
    with AtomicWriter() as writer:
        for path in paths:
            with writer.open(path, **options) as file:
                file.write(content)


def test_target_is_replaced_only_when_the_writer_exits(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    with AtomicWriter() as writer:
        with writer.open(path) as file:
            file.write(b"new")
        assert path.read_bytes() == b"old"
    assert read_directory(tmp_path) == {"a": b"new"}


@pytest.mark.parametrize("failing_call", [1, 2])
def test_fsync_failure_leaves_all_targets_unchanged(tmp_path, monkeypatch, failing_call):
    descriptors = []

    def fail_fsync(descriptor):
        descriptors.append(descriptor)
        if len(descriptors) == failing_call:
            raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space left"):
        write_files([tmp_path / "a", tmp_path / "b"], b"new")
    assert read_directory(tmp_path) == {"a": b"old"}


def test_fixed_name_removes_the_temporary_file_of_a_killed_process(tmp_path):
    (tmp_path / ".a.tmp").write_bytes(b"partially written")
    write_files([tmp_path / "a"], b"new", fixed_name=True)
    assert read_directory(tmp_path) == {"a": b"new"}
