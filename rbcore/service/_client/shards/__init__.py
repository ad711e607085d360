"""Several servers as one table: a layer over one ordinary client for each."""
