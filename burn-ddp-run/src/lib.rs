//! Starts and supervises the ranks of a burn-ddp job.
