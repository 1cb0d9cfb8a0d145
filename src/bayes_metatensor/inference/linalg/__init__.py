"""Linear algebra on the Gaussian likelihood of every task at once."""
