"""Convergence diagnostics, model checks, effects, plots, the export to ArviZ, and the paper's bounds."""

from bayes_metatensor.diagnostics.comparison import Comparison, compare_bounds
from bayes_metatensor.diagnostics.context import DiagnosticContext
from bayes_metatensor.diagnostics.effects import format_main_effects, summarize_effects
from bayes_metatensor.diagnostics.model_checks import ResidualReport, check_residuals
from bayes_metatensor.diagnostics.plots import Plots
from bayes_metatensor.diagnostics.report import Report, diagnose

__all__ = [
    "Comparison",
    "DiagnosticContext",
    "Plots",
    "Report",
    "ResidualReport",
    "check_residuals",
    "compare_bounds",
    "diagnose",
    "format_main_effects",
    "summarize_effects",
]
