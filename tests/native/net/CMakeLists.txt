# Tests of src/net, which need nothing above it.
