"""Put our metrics where Lightning's users look for them."""

import lightning.pytorch as pl
import torch


def publish(trainer: pl.Trainer, metrics: dict[str, float]) -> None:
    """Not through `LightningModule.log`, which copies each number to the card and back."""
    connector = trainer._logger_connector
    for name, value in metrics.items():
        connector._callback_metrics[name] = torch.tensor(value, dtype=torch.float64, device="cpu")
    if trainer.loggers and connector.should_update_logs:
        connector.log_metrics(dict(metrics))  # type: ignore[arg-type]
