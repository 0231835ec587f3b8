"""Read and write tables of labels."""
