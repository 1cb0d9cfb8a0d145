"""Rebuild examples/fertility.csv from the World Bank's fertility rates, as packaged in statsmodels."""

from pathlib import Path

from statsmodels.datasets import fertility

years = [str(year) for year in range(1960, 2011, 5)]
table = fertility.load_pandas().data.set_index("Country Name")[years].dropna()
rows = table.rename_axis(index="country", columns="year").stack().round(2).rename("fertility")
rows.to_csv(Path(__file__).parents[1] / "examples" / "fertility.csv")
