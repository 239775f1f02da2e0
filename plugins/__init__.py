"""The plugin hooks, the policy contract and the built-in checkpoint loaders."""
