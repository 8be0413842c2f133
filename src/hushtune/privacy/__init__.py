"""The mechanism, its accounting and the ledger. docs/guarantee.md gives the order in which to read them."""
