"""How frames are coded. docs/format.md accounts for every byte."""
