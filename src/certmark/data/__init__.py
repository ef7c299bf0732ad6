"""From files, folders, arrays and data sets to `Images`."""
