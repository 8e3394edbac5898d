"""Child processes. They alone import torch, and of numdrift only the protocol."""
