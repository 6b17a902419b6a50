"""Operators that the NPU gets wrong, or lacks, only on integers."""

from qairt._compiler.repairs.rewriting.rules import RuleSet

QUANTIZED = RuleSet("rewrite-quantized")
