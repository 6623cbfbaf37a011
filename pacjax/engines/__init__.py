"""Ways to get properly weighted particles. `table` lists them, and `driver` runs them."""
