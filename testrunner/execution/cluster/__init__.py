"""Running attempts on the workers of a Dask cluster, each of which holds a `Host` of its own."""
