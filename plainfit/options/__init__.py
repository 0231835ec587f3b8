"""The options of the scripts: what each may be, and how flags and paths give them."""
