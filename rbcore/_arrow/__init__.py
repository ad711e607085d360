"""Columns as Arrow tables and Parquet files, and back. pyarrow loads only once it is used."""
