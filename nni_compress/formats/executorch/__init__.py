"""Export to ExecuTorch, lowered to XNNPACK. Every file is run before it is kept."""
