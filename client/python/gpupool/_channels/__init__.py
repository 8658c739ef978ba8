"""Channels: streams of arrays and records from producers to consumers."""

from gpupool._channels.cell import Cell
from gpupool._channels.consumer import Consumer
from gpupool._channels.producer import Producer

__all__ = ["Cell", "Consumer", "Producer"]
