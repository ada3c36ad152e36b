"""Turns text, JSONL and Parquet into token files for moiety."""
