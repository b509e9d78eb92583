"""The options of `doctor` and `bench`. Their work imports torch, which `--help` must not."""

from typing import Annotated

from typer import Option

RanksOption = Annotated[
    int | None, Option("--ranks", min=2, help="Local ranks. Default: one a card, or 2.")
]
DeviceOption = Annotated[str | None, Option(help="cuda or cpu. Default: cuda if there is a card.")]
BackendOption = Annotated[str | None, Option(help="nccl or gloo. Default: nccl on cuda.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def doctor(
    local_ranks: RanksOption = None,
    device: DeviceOption = None,
    backend: BackendOption = None,
    timeout: Annotated[
        float, Option(min=1, max=1e6, help="Seconds until it counts as a hang, training apart.")
    ] = 180,
    as_json: JsonOption = False,
    train: Annotated[
        bool, Option("--train", help="Also train a small model beside DDP, and check the result.")
    ] = False,
    seconds: Annotated[float, Option(min=1, max=1e5, help="About how long --train trains.")] = 100,
) -> None:
    """Check the machines and their link, and recommend a config. Use torchrun across machines."""
    from lightning_rtx._cli import doctor, measure

    setup, seconds = measure.Setup.choose(device, backend, local_ranks), seconds * train
    doctor.report_on(setup, timeout + seconds, seconds, as_json=as_json)


def bench(
    size_mb: Annotated[float, Option(min=0.01, max=4096, help="MiB of fp32 to average.")] = 25,
    repeats: Annotated[int, Option(min=1, help="Timed calls of each.")] = 5,
    local_ranks: RanksOption = None,
    device: DeviceOption = None,
    backend: BackendOption = None,
    timeout: Annotated[float, Option(min=1, max=1e6, help="Seconds for all of it.")] = 600,
    as_json: JsonOption = False,
) -> None:
    """Time an all-reduce with each codec beside the backend's. Use torchrun across machines."""
    from lightning_rtx._cli import bench, measure

    setup = measure.Setup.choose(device, backend, local_ranks)
    bench.report_on(setup, size_mb, repeats, timeout, as_json=as_json)
