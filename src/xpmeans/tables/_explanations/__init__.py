"""Explanations of a table's clusters: names, exemplars, rules, separation, stability and distributions."""
