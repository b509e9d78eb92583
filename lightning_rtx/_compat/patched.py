"""The private names at which `lightning-rtx run` steps in. Reading this imports no framework."""

from lightning_rtx._compat import Private

_DDP = "torch.nn.parallel.DistributedDataParallel"

CONNECTORS = {  # each import of Lightning: a module, and its class that chooses the strategy
    framework: (f"{framework}.{path}", Private(name, f"{framework}.{path}"))
    for path, name, frameworks in [
        (
            "trainer.connectors.accelerator_connector",
            "_AcceleratorConnector",
            ("lightning.pytorch", "pytorch_lightning"),
        ),
        ("connector", "_Connector", ("lightning.fabric", "lightning_fabric")),
    ]
    for framework in frameworks
}
register_builtin_hook = Private("_register_builtin_comm_hook", _DDP)
_FABRICS = "lightning.fabric.Fabric", "lightning_fabric.Fabric"
validate_launched = Private("_validate_launched", *_FABRICS)
is_launched = Private("_launched", *_FABRICS)
convert_tensors = Private("_apply", "torch.nn.Module")
DIFFUSERS_WARMUP = "diffusers.models.model_loading_utils:_caching_allocator_warmup"
