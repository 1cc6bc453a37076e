"""A number format that the package doesn't have: four bits, with a scale and an offset."""

import torch

from nni_compress.number_formats.base import Format


class Offset4(Format):
    name, bits = "offset4", 4
    low, high = 0, 15
    default_group_size = 32

    def fit(self, weight, importance=None):
        least, most = self.grouped(weight).aminmax(dim=2)
        return torch.stack([((most - least) / self.high).clamp(min=1e-12), least], 2)

    def affine(self, parameters):
        return parameters.unbind(2)
