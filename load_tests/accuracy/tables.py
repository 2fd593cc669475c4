"""Prints a benchmark's results."""

import pandas as pd


def markdown(table: pd.DataFrame, formats: dict[str, str]) -> str:
    """Columns without a format of their own have three decimals."""
    rows = [["Set", *table.columns], ["---"] * (1 + table.shape[1])]
    for name, row in table.iterrows():
        cells = (formats.get(str(key), "{:.3f}").format(each) for key, each in row.items())
        rows.append([str(name), *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
