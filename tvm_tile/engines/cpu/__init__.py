"""The CPU back end: its engine, its emitters and their vector code."""
