"""Reading tables as users save them: text, JSON, delimited files, workbooks, Parquet and the Hub."""
