//! Collectives on host memory across processes and machines.
