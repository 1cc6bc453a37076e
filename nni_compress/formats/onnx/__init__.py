"""Export to ONNX. Every file is run in onnxruntime, at several sizes, before it is kept."""
