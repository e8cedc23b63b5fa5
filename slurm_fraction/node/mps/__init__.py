"""The MPS processes that jobs run under."""
