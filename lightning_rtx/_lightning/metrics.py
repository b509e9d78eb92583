"""Put our metrics where Lightning's users look for them."""

import lightning.pytorch as pl
import torch

from lightning_rtx._ring.stats import RingStats


def ring_metrics(step: RingStats) -> dict[str, float]:
    return {
        "rtx/bytes_sent": step.bytes_sent,
        "rtx/compression_ratio": step.compression_ratio,
        "rtx/comm_wait_ms": step.wait_seconds * 1000,
    }


def publish(trainer: pl.Trainer, metrics: dict[str, float]) -> None:
    """Not through `LightningModule.log`, which copies each number to the card and back."""
    connector = trainer._logger_connector
    for name, value in metrics.items():
        connector._callback_metrics[name] = torch.tensor(value, dtype=torch.float64, device="cpu")
    if trainer.loggers and connector.should_update_logs:
        connector.log_metrics(dict(metrics))  # type: ignore[arg-type]
