//! How to get into a process. Knows nothing of patches.
