"""A folder's commit and its check, in one process."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import lightning_rtx as rtx
from lightning_rtx import _folders
from lightning_rtx._durable import Draft, replacing


class Killed(BaseException):
    pass


def write(folder, value, *names):
    for name in ("optimizer.bin", "ema/weights.pt", *names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(torch.full((3,), value), folder / name)


def save(folder, value, *names):
    draft = Draft(_folders.draft_parent(folder, folder.parent), folder.name, f"run{value}")
    write(draft.path, value, *names)
    _folders.commit(draft.path, folder, str(value))
    draft.close()


def values_in(folder):
    names = (name for name in _folders.files_in(folder) if name.endswith((".bin", ".pt", ".pkl")))
    return {name: int(torch.load(folder / name)[0]) for name in names if name[0] != "."}


def test_a_kill_at_any_rename_leaves_one_whole_save_and_the_users_own_files(tmp_path):
    old = dict.fromkeys(["optimizer.bin", "ema/weights.pt", "random_states_1.pkl", "extra.pt"], 1)
    new, outcomes = dict.fromkeys(["optimizer.bin", "ema/weights.pt"], 2), []
    for renames in itertools.count():
        (folder := tmp_path / str(renames) / "run").mkdir(parents=True)
        (folder / "notes.txt").write_text("mine")
        save(folder, 1, "random_states_1.pkl", "extra.pt")
        calls, rename = itertools.count(), os.rename

        def fatal(*paths, calls=calls, renames=renames, rename=rename):
            if next(calls) == renames:
                raise Killed
            rename(*paths)

        with (
            mock.patch.multiple(type(folder), rename=fatal, replace=fatal),
            contextlib.suppress(Killed),
        ):
            save(folder, 2)
            break
        assert len(set(values_in(folder).values())) <= 1  # as a stock framework would find it
        _folders.finish(folder)
        assert _folders.check(folder)
        outcomes.append(values_in(folder))
        save(folder, 3)
        assert {*os.listdir(folder)} == {"notes.txt", "ema", "optimizer.bin", _folders.MANIFEST}
    assert outcomes == [old] + [new] * (len(outcomes) - 1)
    assert len(outcomes) > 5


def test_an_empty_folder_stays_empty_until_the_commit(tmp_path):
    (folder := tmp_path / "run").mkdir()
    assert _folders.draft_parent(folder, tmp_path) == tmp_path
    with mock.patch.object(type(folder), "rename", side_effect=OSError(18, "another mount")):
        assert _folders.draft_parent(folder, tmp_path) == folder


def test_a_file_of_another_save_is_refused_and_the_same_weights_written_again_are_not(tmp_path):
    for value, name in enumerate("ab"):
        (draft := tmp_path / "draft").mkdir()
        write(draft, value)
        save_file({"x": torch.ones(9) * value, "y": torch.ones(2)}, draft / "model.safetensors")
        _folders.commit(draft, tmp_path / name, name)
    again = {"y": torch.ones(2), "z": torch.ones(9)}
    save_file(again, tmp_path / "b/model.safetensors", {"format": "pt"})
    write(tmp_path / "b", 1)
    assert _folders.check(tmp_path / "b")
    for name in ("model.safetensors", "optimizer.bin"):
        mixed = shutil.copytree(tmp_path / "b", tmp_path / f"with {name}")
        shutil.copy(tmp_path / "a" / name, mixed)
        with pytest.raises(rtx.RTXError, match=f"{name} is damaged, or is from another save"):
            _folders.check(mixed)


def test_the_draft_of_a_living_job_stays_and_an_abandoned_one_goes(tmp_path):
    living, dead = Draft(tmp_path, "a", "first"), Draft(tmp_path, "b", "second")
    dead.close(removes=False)
    os.utime(dead.path.parent, (0, 0))
    with replacing(tmp_path / "c") as file:
        file.write(b"new")
    assert {*tmp_path.iterdir()} == {living.path.parent, tmp_path / "c"}


def test_what_is_renamed_into_place_is_on_the_disk_first_and_its_name_after(tmp_path):
    """A power cut, unlike a kill, loses whatever was not synced."""
    synced, renamed, rename = [], [], os.rename

    def checked(source, target):
        held = [source, *source.rglob("*")] if source.is_dir() else [source]
        assert {each.stat().st_ino for each in held} <= set(synced)
        rename(source, target)
        renamed.append(target.name)
        synced.clear()

    with (
        mock.patch("os.fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino)),
        mock.patch.multiple(type(tmp_path), rename=checked, replace=checked),
    ):
        with replacing(tmp_path / "file") as file:
            file.write(b"new")
        assert synced == [tmp_path.stat().st_ino]
        write(tmp_path / "draft", 1)
        _folders.commit(tmp_path / "draft", tmp_path / "folder", "1")
        assert synced == [tmp_path.stat().st_ino]
    assert renamed == ["file", "folder"]


def test_a_draft_that_was_killed_before_it_was_locked_goes_at_the_next_save(tmp_path):
    (tmp_path / ".saved.killed-0.rtx-draft").mkdir()
    rtx.RTXConfig().save(tmp_path / "rtx.yaml")
    assert [each.name for each in tmp_path.iterdir()] == ["rtx.yaml"]
