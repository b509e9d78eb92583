"""A folder's commit and its recovery, in one process."""

import contextlib
import itertools
import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import lightning_rtx as rtx
from lightning_rtx._checkpoint import manifest, recovery, saving
from lightning_rtx._config.storage import Draft, replacing

OWN = "optimizer.bin", "random_states_0.pkl"
HOOKS = "ema/weights.pt", "extra.pt"


@pytest.fixture(autouse=True)
def _own_journal(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def write(folder, value, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(torch.full((3,), value), folder / name)


def save(folder, value, **how):
    with saving.saving_weights(folder, saving.Saver(0, "run", value), "hooks", **how) as it:
        write(folder, value, HOOKS)
        write(it.draft, value, OWN)


def values_in(folder, names=OWN + HOOKS):
    return [int(torch.load(folder / name)[0]) for name in names if (folder / name).exists()]


def is_killed_at(count, work):
    """Run `work` in a fork that ends at once, just before its `count`th change to a folder."""
    if not (pid := os.fork()):
        calls = itertools.count()

        def fatal(call, *args, **kwargs):
            return os._exit(9) if next(calls) == count else call(*args, **kwargs)

        for name in ("rename", "replace", "unlink", "mkdir", "rmdir"):
            setattr(os, name, partial(fatal, getattr(os, name)))
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.slow
@pytest.mark.parametrize("before", ["ours", "stock's", "to be replaced"])
def test_a_kill_at_any_moment_leaves_one_whole_save_and_the_users_own_files(tmp_path, before):
    outcomes, replaces_all = [], before == "to be replaced"
    for count in itertools.count():
        folder = tmp_path / str(count)
        write(folder, 1, OWN + HOOKS) if before == "stock's" else save(folder, 1)
        (folder / "notes.txt").write_text("mine")
        if not is_killed_at(count, lambda it=folder: save(it, 2, replaces_all=replaces_all)):
            break
        assert len(set(values_in(folder, OWN))) <= 1  # as a stock framework would find it
        recovery.recover_journalled()
        assert not manifest.is_saved_over(folder)
        outcomes.append(values_in(folder))
        assert (folder / "notes.txt").exists() == (not replaces_all or 1 in outcomes[-1])
        save(folder, 3)
        left = {*os.listdir(folder)} - {"notes.txt", ".rtx-unfinished"}
        assert left == {*OWN, "ema", "extra.pt", manifest.MANIFEST}
    assert {*map(tuple, outcomes)} == {(1,) * 4, (2,) * 4}
    assert outcomes == sorted(outcomes)


@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_in_a_first_save_leaves_the_folder_as_it_was_or_whole(tmp_path, exists):
    def work():
        with saving.saving_weights(folder, saving.Saver(0, "", 1), "nothing") as it:
            write(it.draft, 1, OWN)

    outcomes = set()
    for count in itertools.count():
        folder = tmp_path / str(count)
        if exists:
            write(folder, 7, ["model.safetensors"])
        if not is_killed_at(count, work):
            break
        recovery.recover_journalled()
        outcomes.add(folder.exists() and tuple(manifest.files_in(folder)))
    own = ("model.safetensors",) * exists
    assert outcomes == {exists and own, tuple(sorted([manifest.MANIFEST, *OWN, *own]))}


@pytest.mark.parametrize(("name", "stays"), [("step-3", False), ("out", True)])
def test_a_numbered_folder_that_the_script_has_made_is_set_aside_by_a_load(tmp_path, name, stays):
    write(folder := tmp_path / name, 1, ["extra.pt"])
    with (
        contextlib.suppress(KeyboardInterrupt),
        saving.saving_weights(folder, saving.Saver(0, "", 1), "nothing"),
    ):
        raise KeyboardInterrupt
    recovery.recover_journalled()
    assert folder.exists()
    recovery.recover(folder, is_wanted=True)
    assert (folder.exists(), len(list(tmp_path.glob("*/extra.pt")))) == (stays, 1)


@pytest.mark.parametrize("in_place", ["nothing", "all"])
def test_weights_that_the_script_writes_after_a_failed_save_stay(tmp_path, in_place):
    with (
        contextlib.suppress(KeyError),
        saving.saving_weights(tmp_path / "out", saving.Saver(0, "", 1), in_place) as it,
    ):
        write(tmp_path / "out" if in_place == "all" else it.draft, 1, ["optimizer.pt"])
        raise KeyError
    write(tmp_path / "out", 2, ["model.safetensors"])
    recovery.recover_journalled()
    assert manifest.files_in(tmp_path / "out") == ["model.safetensors"]


def test_a_save_that_is_under_way_is_not_recovered(tmp_path):
    with saving.saving_weights(tmp_path / "a", saving.Saver(0, "", 1), "nothing") as it:
        write(it.draft, 1, OWN)
        recovery.recover_journalled()
        assert recovery.recover(tmp_path / "a") is None
    assert values_in(tmp_path / "a") == [1, 1]


def test_a_log_that_has_grown_is_not_cut_back(tmp_path):
    def append(value):
        with saving.saving_weights(tmp_path, saving.Saver(0, "", value), "hooks"):
            with (tmp_path / "log").open("a") as file:
                file.write(str(value))
            assert value == 1

    append(1)
    with pytest.raises(AssertionError):
        append(2)
    assert (tmp_path / "log").read_text() == "12"


def test_a_users_edit_keeps_our_state_and_a_stock_save_does_not(tmp_path):
    with saving.saving_weights(tmp_path / "a", saving.Saver(0, "", 1), "nothing") as it:
        write(it.draft, 1, OWN)
        save_file({"x": torch.ones(9)}, it.draft / "model.safetensors")
    for name, edits_weights, others in [("b", True, ()), ("c", False, OWN[:1]), ("d", True, OWN)]:
        write(folder := Path(shutil.copytree(tmp_path / "a", tmp_path / name)), 2, others)
        save_file({"x": torch.ones(9) + edits_weights}, folder / "model.safetensors")
        assert manifest.is_saved_over(folder) == (name == "d")


def test_a_user_may_edit_both_the_weights_and_the_optimizers_state(tmp_path):
    names = "pytorch_model.bin", "optimizer.bin"
    with saving.saving_weights(tmp_path, saving.Saver(0, "", 1), "nothing") as it:
        write(it.draft, 1, [*names, "random_states_0.pkl"])
        os.utime(it.draft / "random_states_0.pkl", (1, 1))
    write(tmp_path, 2, names)
    assert not manifest.is_saved_over(tmp_path)
    write(tmp_path, 1, ["random_states_0.pkl"])  # as a stock run that draws no random number
    assert manifest.is_saved_over(tmp_path)


@pytest.mark.parametrize("has_file", [False, True])
def test_a_users_folder_that_is_named_as_accelerates_stays_and_keeps_its_files(tmp_path, has_file):
    folder = tmp_path / "checkpoints/checkpoint-3"
    with (
        contextlib.suppress(KeyError),
        saving.saving_weights(folder, saving.Saver(0, "", 1), "all"),
    ):
        write(folder, 1, ["config.json"] * has_file)
        raise KeyError
    recovery.recover(folder, is_wanted=True)
    assert (os.listdir(tmp_path), folder.exists()) == (["checkpoints"], False)
    assert len(list(folder.parent.glob("*/config.json"))) == has_file


def test_a_random_state_that_the_script_writes_after_a_failed_save_stays(tmp_path):
    folder = tmp_path / "out"
    with (
        contextlib.suppress(KeyError),
        saving.saving_weights(folder, saving.Saver(0, "", 1), "all"),
    ):
        write(folder, 1, ["rng_state_0.pth"])
        raise KeyError
    write(folder, 7, ["rng_state.pth"])
    recovery.recover(folder)
    assert manifest.files_in(folder) == ["rng_state.pth"]


def test_a_new_folder_goes_after_a_kill_in_the_writing_of_a_random_state(tmp_path):
    def work():
        with (
            saving.saving_weights(folder, saving.Saver(0, "", 1), "all"),
            saving.appearing_whole(folder, 0) as place,
        ):
            write(place, 1, ["rng_state.pth"])
            os._exit(9)

    folder = tmp_path / "checkpoint-9"
    assert is_killed_at(-1, work)
    recovery.recover(folder, is_wanted=True)
    assert not os.listdir(tmp_path)


def test_the_draft_of_a_living_job_stays_and_an_abandoned_one_goes(tmp_path):
    living = Draft(tmp_path, "c")
    living.path.touch()
    (dead := tmp_path / ".dead.rtx-draft").mkdir()
    (dead / "c").touch()
    with replacing(tmp_path / "c") as file:
        file.write(b"new")
    assert {*tmp_path.iterdir()} == {living.path.parent, tmp_path / "c"}


def test_what_is_renamed_into_place_is_on_the_disk_first_and_its_name_after(tmp_path):
    """A power cut, unlike a kill, loses whatever was not synced."""
    synced, renamed, rename = [], [], os.rename

    def checked(source, target):
        in_place = [target.parent / name for name in HOOKS] if source.is_dir() else []
        held = [source, *source.rglob("*"), *in_place]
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
        save(tmp_path / "folder", 1)
        assert {*synced} == {tmp_path.stat().st_ino, (tmp_path / "folder").stat().st_ino}
    assert renamed == ["file", recovery.COMMIT]


def test_a_draft_that_was_killed_before_it_was_locked_goes_at_the_next_save(tmp_path):
    (tmp_path / ".saved.killed-0.rtx-draft").mkdir()
    rtx.RTXConfig().save(tmp_path / "rtx.yaml")
    assert [each.name for each in tmp_path.iterdir()] == ["rtx.yaml"]


def test_a_hooks_link_to_a_folder_outlives_an_unfinished_save(tmp_path):
    with (
        contextlib.suppress(KeyError),
        saving.saving_weights(tmp_path / "out", saving.Saver(0, "", 1), "hooks"),
    ):
        (tmp_path / "out/data").symlink_to(tmp_path.parent)
        raise KeyError
    recovery.recover(tmp_path / "out", is_wanted=True)
    (aside,) = tmp_path.iterdir()
    assert (aside / "data").is_symlink()


@pytest.mark.parametrize("in_place", ["nothing", "hooks", "all"])
def test_the_users_files_with_the_names_of_random_states_outlive_a_failed_save(tmp_path, in_place):
    write(tmp_path, 7, ["rng_state.pth", "random_states_3.pkl"])
    with (
        contextlib.suppress(KeyError),
        saving.saving_weights(tmp_path, saving.Saver(0, "", 1), in_place),
    ):
        write(tmp_path, 1, ["rng_state_1.pth"])
        raise KeyError
    write(tmp_path, 7, ["rng_state_2.pth"])
    recovery.recover(tmp_path)
    assert manifest.files_in(tmp_path) == [
        "random_states_3.pkl",
        "rng_state.pth",
        "rng_state_2.pth",
    ]
