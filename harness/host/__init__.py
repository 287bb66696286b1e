"""One process's part of a harness: what it opens, and the calls that it carries out."""
