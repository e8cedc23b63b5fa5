"""The MPS processes that jobs run under: which layout a job gets, and keeping it alive."""
