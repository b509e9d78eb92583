"""Accelerate's private names."""

from lightning_rtx._compat import Private

_ACCELERATOR = "accelerate.Accelerator"

do_sync = Private("_do_sync", _ACCELERATOR)
models = Private("_models", _ACCELERATOR)
dataloaders = Private("_dataloaders", _ACCELERATOR)
optimizers = Private("_optimizers", _ACCELERATOR)
save_hooks = Private("_save_model_state_pre_hook", _ACCELERATOR)
is_prepared = Private("_is_accelerate_prepared", _ACCELERATOR)
original_forward = Private("_original_forward", _ACCELERATOR)
uncompiled = Private("_orig_mod", "torch._dynamo.eval_frame.OptimizedModule")
mixed_precision = Private("_mixed_precision", "accelerate.state.AcceleratorState")
set_sync_gradients = Private("_set_sync_gradients", "accelerate.state.GradientState")
is_overflow = Private("_is_overflow", "accelerate.optimizer.AcceleratedOptimizer")
non_blocking = Private("_non_blocking", "accelerate.data_loader.DataLoaderShard")
