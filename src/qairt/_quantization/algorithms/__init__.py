"""Stages that change weights or ranges, so that rounding loses less."""
