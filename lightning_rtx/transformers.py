"""`RTXTrainer`, in place of `transformers.Trainer`. It needs the extra `transformers`."""

try:
    import transformers as _transformers  # noqa: F401
except ImportError as _error:
    raise ImportError(
        "lightning_rtx.transformers needs transformers: pip install 'transformers>=4.57'"
    ) from _error

from lightning_rtx._frontends.transformers.trainer import RTXTrainer

__all__ = ["RTXTrainer"]
