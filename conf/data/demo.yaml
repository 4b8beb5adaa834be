name: demo
queries: 1500  # How many queries to generate, each with six pairs.
vague: false  # Leave the colour out of some titles, so that some pairs are hard to grade.
