"""Channels: streams of arrays and records from producers to consumers."""

from gpupool import _arguments, _core
from gpupool._channels import jobs
from gpupool._channels.cell import Cell
from gpupool._channels.consumer import Consumer
from gpupool._channels.producer import Producer

__all__ = ["Cell", "Consumer", "Producer"]

_core.set_channel_parts(Cell, jobs.consumers, _arguments.milliseconds)
