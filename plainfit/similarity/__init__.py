"""Which images look alike: copies, frames and series, found on pixels without a model."""
