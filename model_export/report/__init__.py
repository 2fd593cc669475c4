"""`report.html`: what a bundle's model learned, in one self-contained page."""

from .page import write_report

__all__ = ["write_report"]
