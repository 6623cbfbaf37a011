"""The kinds of prior. `base.Family` says what each offers, and `table` lists them."""
