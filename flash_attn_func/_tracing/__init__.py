"""What Dynamo, torch.export, torch.fx, torch.jit.trace, ONNX and tensor subclasses need of us."""
