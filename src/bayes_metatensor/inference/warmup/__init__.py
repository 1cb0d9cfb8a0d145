"""Initial states, and the choices that warm-up makes from the data."""
