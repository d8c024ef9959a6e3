"""What the walk and the codec have to know of PyTorch. Only the script ever imports it.

Modules, optimizers and schedulers are entered like the script's own objects, and their tensors are
stored as arrays. Their ``state_dict`` would miss plain attributes, and overrule edited settings.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy

_ENTERED = ("torch.nn.modules.module", "torch.optim.optimizer", "torch.optim.lr_scheduler")
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_NUMPYS_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


def is_a(obj: object, name: str) -> bool:
    """Test for one of PyTorch's classes, such as ``nn.Module``."""
    kind = sys.modules.get("torch")
    if kind is None:
        return False
    for part in name.split("."):
        kind = getattr(kind, part, None)
    return isinstance(kind, type) and issubclass(type(obj), kind)


def is_tensor(obj: Any) -> bool:
    """Say whether it is a dense tensor, which an array can hold."""
    return is_a(obj, "Tensor") and str(obj.layout) == "torch.strided" and not obj.is_quantized


def is_entered(obj: object) -> bool:
    """Say whether it is a module, an optimizer or a scheduler with PyTorch's own ``state_dict``."""
    return getattr(getattr(type(obj), "state_dict", None), "__module__", None) in _ENTERED


def is_loader(obj: object) -> bool:
    """Say whether it is a ``DataLoader`` or its iterator, and cannot tell its position."""
    kinds = "utils.data.DataLoader", "utils.data.dataloader._BaseDataLoaderIter"
    return any(is_a(obj, kind) for kind in kinds) and not hasattr(obj, "state_dict")


def require_trackable(name: str, obj: object) -> None:
    """Refuse a loader without a position, and a module whose shapes are not yet known."""
    if is_loader(obj) and "/" not in name:
        raise TypeError(
            f"{name} is a DataLoader with no state_dict, so its place in the epoch cannot be "
            "saved. Use torchdata's StatefulDataLoader. Or do not track it, and make one step of "
            "the run a whole epoch."
        )
    if is_a(obj, "nn.parameter.UninitializedTensorMixin"):
        raise TypeError(f"{name} has no shape yet. Call the lazy module once before you track it.")


def attributes(obj: Any, held: dict[str, Any]) -> dict[str, Any]:
    """Return a module's or a tensor's attributes as the script names them. ``held`` is its dict."""
    if is_tensor(obj):
        return {"requires_grad": obj.requires_grad, "grad": obj.grad} if obj.is_leaf else {}
    if is_a(obj, "optim.Optimizer"):  # A scheduler wraps the method, and keeps it there.
        held.pop("step", None)
    if not is_a(obj, "nn.Module"):
        return held
    private = sys.modules["torch"].nn.Module.__annotations__.keys() - {"training"}
    members = {name: it for key in _REGISTRIES for name, it in held.get(key, {}).items()}
    return {**members, **{name: it for name, it in held.items() if name not in private}}


def global_generators() -> dict[str, Any]:
    """Return, by name, what ``torch.rand`` draws from on each device that is in use."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "default_generator"):
        return {}
    devices = enumerate(torch.cuda.default_generators)
    return {"torch": torch.default_generator, **{f"torch:{n}": it for n, it in devices}}


def to_array(tensor: Any) -> Any:
    """Return a tensor's values. Floats that NumPy lacks, such as bfloat16, become float32."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and str(tensor.dtype) not in _NUMPYS_FLOATS:
        tensor = tensor.float()
    return tensor.numpy()


def from_array(array: Any) -> Any:
    """Return a new tensor on the CPU."""
    return sys.modules["torch"].from_numpy(numpy.array(array, order="C"))


def describe(tensor: Any) -> dict[str, Any]:
    """Return what `rebuild` needs besides the values."""
    return {
        "dtype": str(tensor.dtype).rpartition(".")[2],
        "device": str(tensor.device),
        # The order in memory decides the order of a sum, and so its last bits.
        "axes": sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis)),
        "requires_grad": tensor.is_leaf and tensor.requires_grad,
        "is_parameter": is_a(tensor, "nn.Parameter"),
    }


def rebuild(array: Any, form: dict[str, Any]) -> Any:
    """Return a new tensor. It stays on the CPU if its device is not there."""
    torch = sys.modules["torch"]
    device = torch.device(form["device"])
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        device = "cpu"
    tensor = from_array(array.transpose(form["axes"])).to(device, getattr(torch, form["dtype"]))
    tensor = tensor.permute(numpy.argsort(form["axes"]).tolist()).detach()
    if form["is_parameter"]:
        return torch.nn.Parameter(tensor, form["requires_grad"])
    return tensor.requires_grad_(form["requires_grad"])
