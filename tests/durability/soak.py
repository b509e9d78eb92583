"""Break runs at random moments, restart them, and compare each with a run that was never broken.

`make soak` runs this. A run's seed decides all of it: `--seed N --faults 1` repeats that run.
"""

import argparse
import itertools
import multiprocessing
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from tests.compare import error
from tests.durability import scripts
from tests.durability.faults import KINDS, Fault, StopBefore
from tests.durability.launcher import launch, partial_files, weights_of

EPOCHS, TIMEOUT = 6, 6


def draw_config(draw, *, is_exact, is_local):
    ring = {"compression": "none" if is_exact else draw.choice(["none", "int8", "int4", "int2"])}
    stage = 0 if is_local else draw.choice([0, 0, 1, 2, 3])
    ring["error_feedback"] = ring["compression"] != "none" and draw.random() < 0.5
    config = {"ring": ring, "sharding": {"enable": True, "stage": stage} if stage else {}}
    config["offload"] = {"enable": draw.random() < 0.2}
    if stage and not is_exact:
        codecs = ["none", "int8", "int4"][: 2 + (stage < 3)]
        config["sharding"] |= {"param_compression": draw.choice(codecs), "enable_overlap": True}
    if is_local:
        config["local_steps"] = {"enable": True, "every": draw.randint(1, 5)}
    if not is_exact and draw.random() < 0.5:
        level = draw.choice(["o1", "o2"])
        config["amp"] = {"enable": True, "level": level, "incr_every_n_steps": 4}
    return config


def recovering(draw, config, size):
    shares = draw.choice([None, "auto", [draw.randint(1, 3) for _ in range(size)]])
    elasticity = {"enabled": True, "global_batch_size": scripts.BATCH, "shares": shares}
    sharding = config["sharding"] and config["sharding"] | {"stage": 1}
    return config | {"elasticity": elasticity | {"recover_oom": True}, "sharding": sharding}


def soak(seed, folder, faults=6):
    """One run with up to so many restarts. Gives the count of each kind of fault that struck."""
    draw, script = random.Random(seed), scripts.SCRIPTS[seed % len(scripts.SCRIPTS)]
    is_resized, size = draw.random() < 0.5, draw.randint(1, 4)
    is_local = draw.random() < 0.25
    nan, overflow = draw.sample(range(EPOCHS * scripts.STEPS_PER_EPOCH), 2)
    run = scripts.Run(
        folder / "broken",
        draw_config(draw, is_exact=is_resized, is_local=is_local),
        epochs=EPOCHS,
        workers=draw.choice([0, 0, 1]),
        layout=draw.choice(["one folder", "by step", "automatic"]),
        nan_steps=(nan,),
        overflow_steps=(overflow,),
    )
    expected = weights_of(launch(size, script, replace(run, folder=folder / "unbroken")))
    # Smaller micro-batches round otherwise, so only a run that is compared loosely gets them.
    is_short = is_resized and draw.random() < 0.6
    if is_short:
        steps, places = range(EPOCHS * scripts.STEPS_PER_EPOCH), ["forward", "backward"]
        run.shortages = frozenset(draw.sample(list(itertools.product(steps, range(4), places)), 24))
    struck, mark = Counter({"NaN batch": 1, "overflow": 1}), folder / "struck"
    (starts := folder / "starts").mkdir()
    for attempt in range(faults + 1):
        if is_resized:
            size, run.config = (
                draw.randint(1, 4),
                draw_config(draw, is_exact=True, is_local=is_local),
            )
        if is_short:
            run.config = recovering(draw, run.config, size)
        kind, calls = draw.choice(KINDS), int(2 ** draw.uniform(4, 14))
        victim = 0 if kind == "failed write" or draw.random() < 0.3 else draw.randrange(size)
        fault = Fault(kind, victim, draw.randrange(4), calls, draw.random() < 0.5, mark, starts)
        config = run.config | {"ring": run.config["ring"] | {"timeout": TIMEOUT}}
        faulty = replace(run, config=config, events=fault)
        if attempt == faults:
            faulty = replace(run, events=replace(fault, rank=None))
        endings = launch(size, script, faulty, thaws=(thaws := draw.random() < 0.5))
        if "Start the script again" in endings[0].error:
            # Rank 0 was lost just before a save into a new folder, which the others have made.
            struck["second starts"] += 1
            endings = launch(size, script, faulty, thaws=thaws)
        story = f"seed {seed}, start {attempt}: {script.__name__}, {faulty}, {endings}"
        assert None not in [each.code for each in endings], f"A rank hung. {story}"
        struck[kind] += mark.exists()
        if all(each.result is not None for each in endings):
            break
        assert mark.exists(), f"It failed without a fault. {story}"
        mark.unlink()
        check_survivors(endings, victim, story)
    found = list(endings[0].result.values())
    if is_local:
        check_one_model(endings, None if is_resized else expected, story)
    if is_local and not is_resized:
        steps = sorted(int(path.name) for path in starts.iterdir())
        expected = with_orderly_stops(size, script, replace(run, folder=folder / "orderly"), steps)
    if not (is_local and is_resized):
        tolerance = {"atol": 1e-5 if is_resized else 0, "rtol": 0}
        torch.testing.assert_close(found, expected, **tolerance, msg=lambda text: f"{text} {story}")
    assert not any(each.threads for each in endings), story
    assert not partial_files(run.folder), story
    struck["runs with local steps"] += is_local
    struck["out of memory"] += len(list(run.folder.glob("out of memory *")))
    return struck


def with_orderly_stops(size, script, run, steps):
    """Give the weights of a run that is asked to stop before each of these steps, and resumed.

    Under local steps a resume gives all workers rank 0's optimizer state. So a broken run has the
    bits of this one, and not those of an unbroken one.
    """
    for step in filter(None, steps):
        endings = launch(
            size, script, replace(run, events=StopBefore(step), reads_flag_at_start=True)
        )
        assert all(each.code in (0, -signal.SIGTERM) for each in endings), endings
    return weights_of(launch(size, script, run))


def check_one_model(endings, expected, story):
    """All workers end with the same weights, which are near those of the unbroken run."""
    start = scripts.Net(None, None).state_dict().values()
    first, *others = (
        torch.cat([(new - old).flatten() for new, old in zip(weights, start, strict=True)])
        for weights in [*(each.result.values() for each in endings), *filter(None, [expected])]
    )
    assert first.isfinite().all(), story
    assert all(first.equal(theirs) for theirs in others[: len(endings) - 1]), story
    assert expected is None or error(first, others[-1]) < 0.5, story


def check_survivors(endings, victim, story):
    """Each one that fails names the rank that the fault struck."""
    for rank, ending in enumerate(endings):
        if (
            rank != victim
            and ending.error
            and not ending.error.startswith(("SystemExit", "SIGTERM"))
        ):
            said = (ending.error + ending.log).replace(f"waited for rank {victim}", "")
            assert f"with rank {victim} " in said, story


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="That of the first run")
    parser.add_argument("--jobs", type=int, default=2, help="Runs at a time")
    arguments, started = parser.parse_args(), time.monotonic()
    multiprocessing.set_forkserver_preload(["tests.preload"])
    seeds, total, failures = itertools.count(arguments.seed), Counter(), []

    def work():
        while sum(total[kind] for kind in KINDS) < arguments.faults and len(failures) < 10:
            seed, folder = next(seeds), Path(tempfile.mkdtemp(prefix="rtx-soak-"))
            try:
                total.update(soak(seed, folder), runs=1)
                shutil.rmtree(folder)
                print(f"Seed {seed} passed. So far: {dict(total)}", flush=True)
            except AssertionError as failure:
                failures.append(seed)
                print(f"Seed {seed} FAILED, in {folder}. {failure}", flush=True)
                if arguments.faults == 1:
                    return

    with ThreadPoolExecutor(arguments.jobs) as pool:
        for job in [pool.submit(work) for _ in range(min(arguments.jobs, arguments.faults))]:
            job.result()
    print(f"{dict(total)} in {(time.monotonic() - started) / 60:.0f} minutes. Failed: {failures}")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
