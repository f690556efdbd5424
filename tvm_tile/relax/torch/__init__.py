"""Import a `torch.export` program into Relax. This imports torch."""

from .program import from_exported_program

__all__ = ["from_exported_program"]
