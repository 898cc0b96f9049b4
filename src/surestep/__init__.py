"""Optimizers for PyTorch that are fast, small, and right in every combination."""

from surestep import rules
from surestep.backends.contract import FallbackWarning
from surestep.compile.blocks import compile_blocks, describe_blocks
from surestep.compile.watch import watch_compiles
from surestep.models.param_groups import param_groups
from surestep.optimizers.adafactor import Adafactor
from surestep.optimizers.adam import Adam, AdamW
from surestep.optimizers.in_backward import step_in_backward
from surestep.optimizers.lion import Lion
from surestep.optimizers.micro_adam import MicroAdam
from surestep.optimizers.muon import Muon
from surestep.optimizers.muon_adamw import MuonAdamW
from surestep.optimizers.prodigy import Prodigy
from surestep.optimizers.schedule_free import AdamWScheduleFree
from surestep.optimizers.sgd import SGD
from surestep.tools.ema import EMA
from surestep.tools.export import fp32_state_dict
from surestep.tools.report import describe
from surestep.tools.trainer import for_trainer, use

__version__ = "0.3.0"
__all__ = [
    "EMA",
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "FallbackWarning",
    "Lion",
    "MicroAdam",
    "Muon",
    "MuonAdamW",
    "Prodigy",
    "compile_blocks",
    "describe",
    "describe_blocks",
    "for_trainer",
    "fp32_state_dict",
    "param_groups",
    "rules",
    "step_in_backward",
    "use",
    "watch_compiles",
]
