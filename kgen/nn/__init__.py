"""Layers, with PyTorch's arguments, initial distributions and `state_dict` keys."""

from kgen.nn.layers import GELU, Dropout, Embedding, Flatten, Linear, ReLU, Sigmoid, Tanh
from kgen.nn.module import Module, Sequential
from kgen.nn.norms import BatchNorm2d, LayerNorm, RMSNorm
from kgen.nn.transformer import MultiheadAttention, PositionalEncoding, TransformerEncoderLayer
from kgen.nn.windows import AvgPool2d, Conv1d, Conv2d, Conv3d, MaxPool2d
from kgen.pickles import publish as _publish

__all__ = [
    "GELU", "AvgPool2d", "BatchNorm2d", "Conv1d", "Conv2d", "Conv3d", "Dropout", "Embedding", "Flatten", "LayerNorm",
    "Linear", "MaxPool2d", "Module", "MultiheadAttention", "PositionalEncoding", "RMSNorm", "ReLU", "Sequential",
    "Sigmoid", "Tanh", "TransformerEncoderLayer",
]  # fmt: skip
_publish(__name__, __all__)
