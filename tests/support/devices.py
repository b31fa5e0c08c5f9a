"""A device that has failed for good."""


def break_device(device, replace=setattr):
    """A real assert on a GPU. On a CPU, the calls that would then fail are made to."""
    import torch

    if device.type == "cuda":
        torch.zeros(2, device=device)[torch.tensor([9], device=device)]
        return

    def refuse(*arguments, **options):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    for name in ("empty", "ones"):
        replace(torch, name, refuse)
