"""Read CSV and Parquet files with pandas, for `fit` and for the data of a run."""
