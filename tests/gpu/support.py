import torch

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def devices_of(model):
    return {tensor.device.type for tensor in (*model.parameters(), *model.buffers())}
