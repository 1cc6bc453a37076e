"""Writing models to files and reading them back: our own format, and ONNX."""
