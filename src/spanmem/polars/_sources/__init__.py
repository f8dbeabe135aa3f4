"""The rows that a query starts from: files, read by Polars' rules, frames, and kept results."""
