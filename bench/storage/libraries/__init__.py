"""One module for each library. Its buffers are used as those of `bench.replay.libraries` are."""
