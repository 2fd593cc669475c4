"""Results go to standard output, and progress to standard error. Users' text is never markup."""

from rich.console import Console

results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
progress = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
