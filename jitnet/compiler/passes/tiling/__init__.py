"""Host loops over blocks of rows: to bound memory, to skip masked work, and to group by data."""
