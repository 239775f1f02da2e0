"""Writes TorchScript as earlier releases of torch did, to test the reading of such files.

torch 2.16 no longer exports these functions, and this is the one module that imports them.
"""

from torch.jit._freeze import freeze as freeze_module
from torch.jit._script import script as script_module
from torch.jit._trace import trace as trace_module
from torch.jit._trace import trace_module as trace_methods

__all__ = ["freeze_module", "script_module", "trace_methods", "trace_module"]
