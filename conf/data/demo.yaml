name: demo
queries: 1500  # How many queries to generate, each with six pairs.
