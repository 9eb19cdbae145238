from .check import check_gpus
from .main import install

__all__ = ["check_gpus", "install"]
