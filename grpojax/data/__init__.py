"""Files and hub data sets to rows, rows to token ids, and which rows come next."""
