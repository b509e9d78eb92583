"""`offload.frozen`: frozen weights live in host memory, and visit the card block by block.

An `OffloadedTensor` lies in a storage of the card that is resized to nothing between uses. Its
`__torch_dispatch__` has the `Uploader` fill that storage before each op. So the result is right
wherever a weight or a view of it has been kept: bitsandbytes keeps them on autograd's context,
where no hook sees them. The hooks on the blocks, which are those of stage 3, only start the next
upload early.

A storage is filled from `HostBytes`, which never change; by casting another one, for autocast's
copies; or in stage 3 by an all-gather. The uploader belongs to the process, since a script moves
its models before a run exists.
"""
