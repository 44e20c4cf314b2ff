"""Tensor subclasses that keep their values in other tensors. Like quantised ones, they support few operations."""

import torch


class Opaque(torch.Tensor):
    """It does not say which its inner tensors are, and its offset is a Python number."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, offset):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale, offset):
        self.codes, self.scale, self.offset = codes, scale, offset

    @classmethod
    def random(cls, seed, shape=(3, 6)):
        generator = torch.Generator().manual_seed(seed)
        codes = torch.randint(-99, 99, shape[::-1], dtype=torch.int8, generator=generator).t()
        return cls(codes, torch.rand((), generator=generator), 0.5 + seed)

    def plain(self):
        scale = self.scale.plain() if isinstance(self.scale, Opaque) else self.scale
        return self.codes * scale + self.offset

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(f"{cls.__name__} does not support {function}")
        return cls(args[0].codes, args[0].scale, args[0].offset)


class Quantised(Opaque):
    def __tensor_flatten__(self):
        return ["codes", "scale"], self.offset

    @staticmethod
    def __tensor_unflatten__(inner, offset, size, stride):
        return Quantised(inner["codes"], inner["scale"], offset)


def nested(seed):
    """Its scales are quantised too."""
    return Quantised(Quantised.random(seed).codes, Quantised.random(seed + 100), 0.0)


class InContainers(Opaque):
    """Its scale lies in a list, and its offset in a tuple in a dict."""

    def __init__(self, codes, scale, offset):
        self.codes, self.scales, self.offsets = codes, [scale], {"rows": (offset, "unused")}

    scale = property(lambda self: self.scales[0])
    offset = property(lambda self: self.offsets["rows"][0])
