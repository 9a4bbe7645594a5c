"""`torch.compiler.disable`, without the seconds that it takes to import the compiler at start."""

from torch._compile import _disable_dynamo

uncompiled = _disable_dynamo
