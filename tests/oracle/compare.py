"""Run drawn scripts under stock and under this package, and compare all that they leave.

`make oracle` runs this. A seed decides a script: `--seed N --draws 1` repeats that one.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from lightning_rtx._run import notices, patches
from tests.durability.launcher import launch
from tests.oracle.parts import Script, Start
from tests.oracle.scripts import SCRIPTS, weights_of

_OURS = re.compile(r"lightning_rtx\.(pt|manifest\.json)|\.rtx-files-\d+\.json")


def run_rank(script, resumes, folder, is_ours):
    os.chdir(folder)
    if is_ours and script.through_run:
        os.environ[notices.FOLDER_VARIABLE] = str(folder.parent / "notices")
        patches.install()
    start = Start(script, resumes)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        models = SCRIPTS[script.front_end](start, is_ours and not script.through_run)
    # Times differ from run to run, so only the words are compared.
    return weights_of(models), start.events, re.findall("[a-z_/]{3,}", printed.getvalue())


def files_in(folder):
    """Each entry that is not ours, with a link's target and a text's content."""
    found = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            found[name] = os.readlink(path)
        elif not _OURS.fullmatch(path.name):
            found[name] = path.suffix == ".txt" and path.read_text()
    return found


def compare(seed, folder):
    script, (stock, ours) = Script.draw(seed), (folder / "stock", folder / "ours")
    for each in (stock, ours, folder / "notices"):
        each.mkdir()
    (config := folder / "exact.yaml").write_text("ring: {compression: none}")
    variables = {"LIGHTNING_RTX_CONFIG": str(config), "TORCHELASTIC_RUN_ID": "oracle"}
    for resumes, size in enumerate(script.sizes):
        # On several ranks, Lightning's own handler of SIGTERM starts a collective, and may hang.
        stock_size = 1 if script.ending == "SIGTERM" else size
        expected, found = (
            launch(ranks, run_rank, script, bool(resumes), place, place == ours, **variables)
            for ranks, place in [(stock_size, stock), (size, ours)]
        )
        story = f"Seed {seed}, start {resumes}: {script}\nStock: {expected}\nOurs: {found}"
        codes = [each.code for each in found]
        if script.ending == "exception":  # a rank may hear of another's before it raises its own
            assert 0 not in codes + [each.code for each in expected], story
            continue
        if script.ending == "SIGTERM":
            assert codes == [expected[0].code] * size, story
            continue
        assert codes == [each.code for each in expected] == [0] * size, story
        if script.through_run:
            assert (folder / "notices/trained").exists(), story
        for mine, theirs in zip(found, expected, strict=True):
            assert mine.result[1:] == theirs.result[1:], (
                f"{mine.result[1:]}\n{theirs.result[1:]}\n{story}"
            )
            torch.testing.assert_close(
                mine.result[0],
                theirs.result[0],
                atol=5e-3 if script.is_bf16 else 1e-5,
                rtol=0,
                msg=lambda text, story=story: f"{text}\n{story}",
            )
        assert files_in(ours) == files_in(stock), f"{files_in(ours)}\n{files_in(stock)}\n{story}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="That of the first script")
    parser.add_argument("--jobs", type=int, default=2, help="Scripts at a time")
    arguments, started = parser.parse_args(), time.monotonic()
    multiprocessing.set_forkserver_preload(["tests.preload"])

    def differs(seed):
        with tempfile.TemporaryDirectory(prefix="rtx-oracle-") as folder:
            try:
                compare(seed, Path(folder))
            except AssertionError as failure:
                print(f"Seed {seed} DIFFERS. {failure}", flush=True)
                return True
        print(f"Seed {seed} is the same.", flush=True)
        return False

    seeds = range(arguments.seed, arguments.seed + arguments.draws)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = [seed for seed, it in zip(seeds, pool.map(differs, seeds), strict=True) if it]
    minutes = (time.monotonic() - started) / 60
    print(f"{len(seeds)} scripts in {minutes:.0f} minutes. These differ: {failures}")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
