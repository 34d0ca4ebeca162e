"""A lender's own default model in a bundle: its conversion to ONNX, the check of that, and how it is served."""
