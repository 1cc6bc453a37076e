"""Shrink a YOLOv8, fine-tune it with ultralytics' trainer, and export it to ONNX.

python examples/yolo.py WEIGHTS.pt DATA.yaml EPOCHS IMAGE_SIZE

ultralytics is under the AGPL, and is no dependency of this package: install it yourself.
"""

import sys
from pathlib import Path

from torchvision.io import decode_image
from torchvision.transforms.functional import resize
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

import nni_compress as nc


class KeepsItsShape(DetectionTrainer):
    """The stock trainer builds a dense model from the YAML, and copies in the weights that fit."""

    def get_model(self, cfg=None, weights=None, verbose=True):
        return weights


weights, data, epochs, size = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
yolo = YOLO(weights)
photo = next(Path(data).parent.rglob("*.jpg"))
image = resize(decode_image(photo, "RGB"), [size, size])[None] / 255

dense = yolo.model.eval()
nc.L1FilterPruner(dense, [{"op_types": ["Conv2d"], "sparsity": 0.3}], dummy_input=image).compress()
result = nc.shrink(dense, image)
print(result.report)

yolo.model = result.model
yolo.train(trainer=KeepsItsShape, data=data, epochs=epochs, imgsz=size, amp=False, plots=False)
print(f"{sum(p.numel() for p in yolo.model.parameters()):,} parameters after training")
print(nc.export_onnx(yolo.model, image, "yolo.onnx", forward=lambda model, x: model(x)[0]))
