"""A seeded property test: a warm build and a cold build give byte-identical artifacts."""
