"""FastConformer, the architecture of NVIDIA's Parakeet models."""

from samebits.models.conformer.config import ConformerConfig
from samebits.models.conformer.model import Conformer

__all__ = ["Conformer", "ConformerConfig"]
