"""The shape of the project: a few scripts in the root, over one package in layers."""
