"""Loaders for torch files and modules. Each builds an `nn.Module` for `TorchPolicy`."""
