"""`report.html`: what a bundle's model learned, in one self-contained page."""
